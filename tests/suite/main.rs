//! The tests of the whole engine, in one executable. Select them by name, as in `conformance::layers` or `gpu`.

mod conformance;

use std::process::ExitCode;

use ferrocaffe_tests::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    conformance::register(&mut suite);
    suite.run()
}
