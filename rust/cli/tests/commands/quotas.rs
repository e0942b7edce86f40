//! The thread pool under a control group's quota. The groups are stand-ins, which only the child process sees.

use std::process::Command;

use ferrocaffe_tests::environment;

use crate::project::{finish, our_binary};
use crate::{Tests, tests};

pub const TESTS: Tests = tests![both_versions_of_control_groups_bound_the_pool];

fn assert_threads(set_up: &str, expected: &str) {
    let script = format!(
        "set -e; mount -t tmpfs none /sys/fs/cgroup; mount -t tmpfs none /proc; mkdir /proc/self; cd /sys/fs/cgroup
         {set_up}
         exec \"$0\" device_query"
    );
    let [program, flags @ ..] = environment::private_mounts().unwrap();
    let mut command = Command::new(program);
    command.args(flags).args(["sh", "-c", &script]).arg(our_binary());
    command.env_remove("FERROCAFFE_THREADS").env_remove("OMP_NUM_THREADS").env("CUDA_VISIBLE_DEVICES", "");
    finish(command, 0).assert_names(&[expected]);
}

fn both_versions_of_control_groups_bound_the_pool() {
    for (quota, expected) in [(50_000, "CPU: 1 thread,"), (150_000, "CPU: 1 thread,"), (200_000, "CPU: 2 threads,")] {
        let first = format!(
            "echo 1:cpu:/job >/proc/self/cgroup; mkdir -p cpu/job
             echo {quota} >cpu/job/cpu.cfs_quota_us; echo 100000 >cpu/job/cpu.cfs_period_us"
        );
        // Here the quota is that of the enclosing group.
        let second = format!(
            "echo 0::/pod/job >/proc/self/cgroup; mkdir -p pod/job; touch cgroup.controllers pod/job/cgroup.controllers
             echo {quota} 100000 >pod/cpu.max; echo max 100000 >pod/job/cpu.max"
        );
        assert_threads(&first, expected);
        assert_threads(&second, expected);
    }
}
