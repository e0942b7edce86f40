//! The states into which a cache can get. Each is tried on the stand-ins and on a real GPU.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use ferrocaffe_gpu::cache::{self, Cache, SECTIONS};

use crate::project::{Log, Project, finish};

/// A job that compiles kernels and times algorithms.
pub struct Job<'a> {
    pub project: &'a Project,
    pub command: &'a (dyn Fn() -> Command + Sync),
    /// Judges what the job printed.
    pub check: &'a (dyn Fn(&Log) + Sync),
}

type Spoil<'a> = &'a (dyn Fn(&Path) + Sync);

pub fn section(root: &Path, name: &str) -> Cache {
    Cache::new(Some(root.to_owned()), name)
}

pub fn copy_section(from: &Path, to: &Path, name: &str) {
    let (from, to) = (section(from, name), section(to, name));
    from.keys().iter().for_each(|key| from.get(key).iter().for_each(|contents| to.put(key, contents)));
}

fn entries(root: &Path) -> Vec<PathBuf> {
    SECTIONS.iter().flat_map(|name| root.join(name).read_dir().unwrap()).map(|entry| entry.unwrap().path()).collect()
}

fn rewrite(root: &Path, change: fn(&mut Vec<u8>)) {
    for path in entries(root) {
        let mut bytes = fs::read(&path).unwrap();
        change(&mut bytes);
        fs::write(path, bytes).unwrap();
    }
}

fn garble(root: &Path) {
    rewrite(root, |bytes| bytes.iter_mut().rev().take(8).for_each(|byte| *byte ^= 0x55));
}

/// Each file gets what was made from another source.
fn rotate(root: &Path) {
    let paths = entries(root);
    let contents: Vec<_> = paths.iter().map(|path| fs::read(path).unwrap()).collect();
    paths.iter().zip(contents.iter().cycle().skip(1)).for_each(|(path, other)| fs::write(path, other).unwrap());
}

fn set_mode(root: &Path, mode: u32) {
    SECTIONS.iter().for_each(|name| fs::set_permissions(root.join(name), fs::Permissions::from_mode(mode)).unwrap());
}

/// Makes permissions bind the child even if it is root's.
fn give_up_privileges(command: &mut Command) {
    const CAP_DAC_OVERRIDE: libc::c_ulong = 1;
    // SAFETY: only system calls are made after the fork. They fail for other users, who do not need them.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_CAPBSET_DROP, CAP_DAC_OVERRIDE);
            libc::prctl(libc::PR_SET_SECUREBITS, libc::SECBIT_NOROOT as libc::c_ulong);
            Ok(())
        })
    };
}

impl Job<'_> {
    pub fn run_in(&self, root: &Path, prepare: fn(&mut Command)) {
        let (mut command, start) = ((self.command)(), Instant::now());
        prepare(command.env("FERROCAFFE_CACHE_DIR", root));
        (self.check)(&finish(command, 0));
        println!("The cache {:?} gave the right answer in {:.1?}", root.file_name().unwrap(), start.elapsed());
    }

    /// `foreign_cubin` is whole, but for another card.
    pub fn run_in_every_state(&self, foreign_cubin: &[u8]) {
        let healthy = self.project.path("absent");
        self.run_in(&healthy, |_| {});
        let [kernels, choices] = SECTIONS.map(|name| section(&healthy, name).keys());
        assert!(kernels.len() > 3 && !choices.is_empty());
        let outdate = |root: &Path| {
            kernels.iter().for_each(|key| section(root, "kernels").put(key, foreign_cubin));
            choices.iter().for_each(|key| section(root, "tuning").put(key, &[2, u8::MAX]));
        };
        let states: [(&str, Spoil<'_>); 6] = [
            ("truncated", &|root| rewrite(root, |bytes| bytes.truncate(bytes.len() - 5))),
            ("garbled", &garble),
            ("emptied", &|root| rewrite(root, Vec::clear)),
            ("misplaced", &rotate),
            ("stale", &outdate),
            ("read-only", &garble),
        ];
        let try_state = |name: &str, spoil: Spoil<'_>| {
            let root = self.project.path(name);
            SECTIONS.iter().for_each(|name| copy_section(&healthy, &root, name));
            spoil(&root);
            if name == "read-only" {
                set_mode(&root, 0o555);
                self.run_in(&root, give_up_privileges);
                set_mode(&root, 0o755);
                assert_eq!(cache::damaged(&root), kernels.len() + choices.len(), "the folder was written to");
            } else {
                self.run_in(&root, |_| {});
                let is_healed =
                    |key: &String| section(&root, "kernels").get(key).is_some_and(|cubin| cubin != foreign_cubin);
                assert!(cache::damaged(&root) == 0 && kernels.iter().all(is_healed), "the {name} cache did not heal");
            }
        };
        std::thread::scope(|scope| {
            for (name, spoil) in states {
                scope.spawn(move || try_state(name, spoil));
            }
        });
    }

    pub fn run_eight_at_once(&self) {
        let root = self.project.path("shared by eight");
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| self.run_in(&root, |_| {}));
            }
        });
        let counted: usize = cache::usage(&root).iter().map(|part| part.entries).sum();
        assert!(counted > 3 && counted == entries(&root).len() && cache::damaged(&root) == 0);
    }
}

/// Makes the job's process find every disk full.
pub fn fill_the_disk(command: &mut Command) {
    // SAFETY: only system calls are made after the fork, and the pointer is to a temporary.
    unsafe {
        command.pre_exec(|| {
            libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
            libc::setrlimit(libc::RLIMIT_FSIZE, &libc::rlimit { rlim_cur: 100, rlim_max: 100 });
            Ok(())
        })
    };
}

/// Whether a command's process loads any library of NVIDIA's, by the loader's own account.
pub fn loads_cuda(mut command: Command) -> bool {
    command.env("LD_DEBUG", "files");
    let log = finish(command, 0).0;
    assert!(log.contains("file=libc.so"), "the loader gave no account");
    let files = log.split("file=").skip(1).filter_map(|rest| rest.split_whitespace().next()?.rsplit('/').next());
    files.into_iter().any(|name| ["libcu", "libnv", "libnccl"].iter().any(|start| name.starts_with(start)))
}
