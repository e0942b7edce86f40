use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread;

use ferrocaffe_data::pipeline::{Pipeline, Weight, write_batch};
use ferrocaffe_engine::{Blob, ErrorKind, Result, ensure};

struct Numbered {
    number: usize,
    /// It only says so.
    bytes: usize,
}

impl Weight for Numbered {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

fn light(number: usize) -> Numbered {
    Numbered { number, bytes: 0 }
}

fn jobs(numbers: impl IntoIterator<Item = usize>) -> impl FnMut() -> Result<Option<Numbered>> {
    let mut numbers = numbers.into_iter();
    move || Ok(numbers.next().map(light))
}

fn number(_: Numbered, sample: Result<Numbered>) -> Result<usize> {
    Ok(sample?.number)
}

#[test]
fn samples_keep_their_order_and_a_failure_or_a_panic_stays_with_its_job() {
    for threads in [1, 2, 7] {
        let mut pipeline = Pipeline::new(threads, 5, |job: &Numbered| {
            (0..job.number * 7 % 5).for_each(|_| thread::yield_now());
            ensure!(job.number % 9 != 4, File, "expected");
            assert!(job.number != 50, "expected");
            Ok(light(2 * job.number))
        });
        let outcome = |job, sample| Ok(number(job, sample).map_err(|error| error.kind()));
        let expected = (0..200).map(|number| match number {
            50 => Err(ErrorKind::Internal),
            _ if number % 9 == 4 => Err(ErrorKind::File),
            _ => Ok(2 * number),
        });
        assert_eq!(pipeline.take(300, &mut jobs(0..200), outcome).unwrap(), Vec::from_iter(expected));
    }
}

#[test]
fn all_threads_work_at_once_and_end_with_the_pipeline() {
    let all_are_in = Arc::new(Barrier::new(5));
    let shared = all_are_in.clone();
    let mut pipeline = Pipeline::new(5, 1, move |job: &Numbered| {
        shared.wait();
        Ok(light(job.number))
    });
    assert_eq!(pipeline.take(5, &mut jobs(0..5), number).unwrap(), [0, 1, 2, 3, 4]);
    drop(pipeline);
    assert_eq!(Arc::strong_count(&all_are_in), 1);
}

#[test]
fn behind_a_closed_gate_only_the_owner_works() {
    let owner = thread::current().id();
    let mut pipeline = Pipeline::new(4, 8, move |_: &Numbered| Ok(light(usize::from(thread::current().id() == owner))));
    pipeline.gate().set_open(false);
    assert_eq!(pipeline.take(500, &mut jobs(0..), number).unwrap(), [1; 500]);
}

#[test]
fn heavy_jobs_and_samples_are_not_worked_far_ahead() {
    const HEAVY: usize = 64 << 20;
    for (job_bytes, sample_bytes, most_ahead) in [(HEAVY, 0, 2), (0, HEAVY, 2 + 3)] {
        let started = Arc::new(AtomicUsize::new(0));
        let counter = started.clone();
        let mut pipeline = Pipeline::new(3, 100, move |job: &Numbered| {
            counter.fetch_add(1, SeqCst);
            Ok(Numbered { number: job.number, bytes: sample_bytes })
        });
        let mut numbers = (0..).map(|number| Numbered { number, bytes: job_bytes });
        let check = |job: Numbered, _| {
            (0..20).for_each(|_| thread::yield_now());
            assert!(started.load(SeqCst) <= job.number + 1 + most_ahead);
            Ok(())
        };
        assert_eq!(pipeline.take(30, &mut || Ok(numbers.next()), check).unwrap().len(), 30);
    }
}

#[test]
fn a_job_that_lacked_memory_beside_others_runs_again_alone() {
    let (running, tries, all_are_in) = (AtomicUsize::new(0), AtomicUsize::new(0), Barrier::new(3));
    let mut pipeline = Pipeline::new(3, 1, move |job: &Numbered| {
        running.fetch_add(1, SeqCst);
        let is_first_try = tries.fetch_add(1, SeqCst) < 3;
        if is_first_try {
            all_are_in.wait();
        }
        let others = running.fetch_sub(1, SeqCst) - 1;
        ensure!(!is_first_try && others == 0, OutOfMemory, "expected");
        Ok(light(job.number))
    });
    assert_eq!(pipeline.take(3, &mut jobs(0..3), number).unwrap(), [0, 1, 2]);
}

#[test]
fn a_large_batch_is_written_in_shares_and_padded() {
    let blob = Blob::new(&[8, 1, 1024, 1024]).unwrap();
    blob.data().fill(9.0).unwrap();
    write_batch(&blob, [8, 1, 1024, 1024], &[1u8, 2, 3, 4, 5, 6, 7], 3, |&value, out| {
        out.fill(value.into());
        Ok(())
    })
    .unwrap();
    let ends = |values: &[f32]| Vec::from_iter(values.chunks(1 << 20).map(|item| [item[0], item[item.len() - 1]]));
    assert_eq!(blob.data().read(ends).unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 0.0].map(|value| [value; 2]));
}
