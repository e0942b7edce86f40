//! A developer can stop the pipeline of passes anywhere, and still gets right answers.

use std::env;
use std::process::Command;

use ferrocaffe_tests::{Outcome, Suite};

/// At least as many as any target has.
const OPTIONAL_PASSES: usize = 17;

pub fn register(suite: &mut Suite) {
    suite.add("passes::a_plan_runs_without_its_later_optional_passes", stopped);
    suite.add("passes::a_wrong_setting_is_named", wrong_settings);
}

/// Runs a comparison with the reference in a process of its own. Returns whether it passed, and what it printed.
fn convolutions_with(variable: &str, value: &str) -> Outcome<(bool, String)> {
    let mut command = Command::new(env::current_exe()?);
    let output = command.args(["--exact", "fusion::convolutions::fused"]).env(variable, value).output()?;
    Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

fn stopped() -> Outcome {
    for passes in (0..OPTIONAL_PASSES).step_by(3) {
        let (passed, text) = convolutions_with("FERROCAFFE_STOP_AFTER_PASSES", &passes.to_string())?;
        assert!(passed && text.contains(" 1 passed"), "after {passes} passes: {text}");
    }
    Ok(())
}

fn wrong_settings() -> Outcome {
    for (variable, hint) in
        [("FERROCAFFE_STOP_AFTER_PASSES", "a whole number"), ("FERROCAFFE_DUMP_AFTER_PASS", "fold_batch_norm")]
    {
        let (passed, text) = convolutions_with(variable, "nonsense")?;
        assert!(!passed && text.contains(variable) && text.contains(hint), "{text}");
    }
    Ok(())
}
