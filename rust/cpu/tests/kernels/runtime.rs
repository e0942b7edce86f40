//! What holds for programs as a whole.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ferrocaffe_engine::ErrorKind;
use ferrocaffe_engine::ir::{IndexRange, Stage};

use crate::harness::{Bench, Case, Loaded};
use crate::products::{convolve, square};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it passes everything on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: by the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: by the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn a_bad_label_is_an_error(bench: &mut Bench) {
    let case = Case::new(0);
    case.builder.enter("loss".into(), Stage::Main);
    case.given(&[4], vec![0.0, -1.0, 10.0, 3.0]).check_indices(IndexRange {
        noun: "label",
        limit: 10,
        ignored: Some(-1),
    });
    let (graph, contents) = case.finish();
    let error = Loaded::new(&*bench.backends[0], &graph).run(&contents).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_eq!(error.to_string(), "layer 'loss': label 10 is outside the range 0 to 9 (10 values)");
}

pub fn a_stable_filter_is_packed_again_when_it_changes(bench: &mut Bench) {
    let (case, geometry) = (Case::new(0), square(1, [1, 1, 1], [1, 1, 1, 0]));
    let (filter, slot) = case.slot(&[1; 4], vec![2.0], true);
    let output = case.output(case.given(&[1; 4], vec![3.0]).convolve(filter, None, &geometry));
    let (graph, mut contents) = case.finish();
    let mut loaded = Loaded::new(&*bench.backends[0], &graph);
    assert_eq!(loaded.run(&contents).unwrap()[&output], [6.0]);
    contents.insert(slot, vec![5.0]);
    assert_eq!(loaded.run(&contents).unwrap()[&output], [15.0]);
}

pub fn a_warm_run_allocates_nothing(bench: &mut Bench) {
    let case = Case::new(0);
    convolve(&case, &square(4, [20, 50, 1], [12, 5, 1, 0]));
    let (first, second) = (square(1, [3, 32, 1], [70, 3, 1, 1]), square(1, [32, 8, 1], [70, 1, 1, 0]));
    let chained = case.source(&first.input_shape()).convolve(case.stable(&first.filter_shape()), None, &first);
    case.output(chained.convolve(case.stable(&second.filter_shape()), None, &second));
    let scores = case.source(&[64, 300]).matmul(false, case.source(&[100, 300]), true, None);
    case.output(scores.softmax(1).ln().sum());
    let (graph, contents) = case.finish();
    // With one thread, every task runs where the allocations are counted.
    let mut loaded = Loaded::new(&*bench.backends[0], &graph);
    loaded.run(&contents).unwrap();
    let before = ALLOCATIONS.get();
    loaded.stage(Stage::Main).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
}
