//! Compiles a formula to instructions that each compute one term for a block.
//!
//! Each instruction has a block of scratch, but an input that lies dense in memory is read in place, and a result is
//! written in place where that overwrites no input too early.

use ferrocaffe_engine::ir::{Binary, Formula, Tensor, Term, Unary, Walk};
use ferrocaffe_engine::{Result, ensure, shape};

use super::arithmetic::{self, Function, Link, Operation};
use super::blocks::{Blocks, MAX_OPERANDS};
use crate::kernel::{LINE, Site};
use crate::mixed::{Conversion, Format};
use crate::simd::Vector;

/// The elements of a block.
const CAPACITY: usize = 512;

/// The room for one term. A gather may overshoot by a vector, and the odd line spreads terms over the cache.
pub const REGISTER: usize = CAPACITY + LINE;

/// A set of terms.
pub type Terms = u128;
pub const MAX_TERMS: usize = Terms::BITS as usize;

pub enum Action {
    Constant(f32),
    /// The operand with this index is read where it lies.
    Dense(usize),
    Gather(usize),
    Coordinate(usize),
    Apply(Function, [usize; 3]),
    Chain(usize, Vec<Link>),
}

pub struct Instruction {
    pub term: usize,
    pub action: Action,
    pub reads: Terms,
    /// The output that it writes in place of its scratch.
    pub output: Option<usize>,
    /// Whether it may differ from one block to the next.
    moves: bool,
}

pub struct Code {
    pub blocks: Blocks,
    pub instructions: Vec<Instruction>,
    /// So many instructions at the start give the same for all blocks of one size.
    pub fixed: usize,
    /// The term and the output of each result that is not written in place.
    pub copies: Vec<(usize, usize)>,
    /// For each input and each output that is narrow, its conversion to f32 or from it.
    pub widenings: Vec<Option<Conversion>>,
    pub narrowings: Vec<Option<Conversion>>,
    cycles_per_vector: usize,
}

impl Code {
    pub fn new<V: Vector>(site: Site<'_>, formula: &Formula, domain: &[usize]) -> Result<Self> {
        let Site { plan, node, .. } = site;
        let inputs: Vec<&Tensor> = node.inputs.iter().map(|&value| plan.tensor(value)).collect();
        let walk = Walk::of_formula(formula, domain, &inputs, site.output(0));
        let fits = formula.terms.len() <= MAX_TERMS && walk.strides.len() <= MAX_OPERANDS;
        ensure!(fits, Internal, "layer '{}': a formula of {} terms is too long", node.layer, formula.terms.len());
        let blocks = Blocks::new(walk, CAPACITY);

        // For each output, the input terms that it overwrites.
        let overwritten = |&output: &usize| {
            let shares_memory = |input: usize| plan.values[node.inputs[input]].location == plan.values[output].location;
            set_of(
                (0..formula.terms.len())
                    .filter(|&term| matches!(formula.terms[term], Term::Input(i) if shares_memory(i))),
            )
        };
        let overwritten: Vec<Terms> = node.outputs.iter().map(overwritten).collect();
        let read_too_late =
            overwritten.iter().fold(0, |all, terms| all | terms) & set_of(formula.results.iter().copied());
        let narrow = |&value: &usize| Some(Format::of(site, value)).filter(|&format| format != Format::F32);
        let widenings =
            Vec::from_iter(node.inputs.iter().map(|input| Some(Conversion::new(narrow(input)?, Format::F32))));
        let narrowings =
            Vec::from_iter(node.outputs.iter().map(|output| Some(Conversion::new(Format::F32, narrow(output)?))));
        let widened = (0..formula.terms.len())
            .filter(|&term| matches!(formula.terms[term], Term::Input(i) if widenings[i].is_some()));
        let mut instructions = translate::<V>(formula, &blocks, inputs.len(), read_too_late | set_of(widened));
        let copies = place_results(&mut instructions, &formula.results, &overwritten, &narrowings);
        let fixed =
            instructions.iter().take_while(|instruction| !instruction.moves && instruction.output.is_none()).count();
        let cycles_per_vector = formula.terms.len() * if formula.is_cheap() { 1 } else { 4 } + 2;
        Ok(Self { blocks, instructions, fixed, copies, widenings, narrowings, cycles_per_vector })
    }

    pub fn scratch(&self) -> usize {
        self.instructions.len() * REGISTER
    }

    pub fn block_cycles(&self) -> usize {
        50 + shape::count(&self.blocks.size) * self.cycles_per_vector / 8
    }
}

fn set_of(terms: impl IntoIterator<Item = usize>) -> Terms {
    terms.into_iter().fold(0, |set, term| set | 1 << term)
}

fn operands(term: Term) -> Vec<usize> {
    match term {
        Term::Input(_) | Term::Constant(_) | Term::Coordinate(_) => vec![],
        Term::Unary(_, x) => vec![x],
        Term::Binary(_, a, b) => vec![a, b],
        Term::Select(test, yes, no) => vec![test, yes, no],
    }
}

/// The slope, if a selection is that of a leaky ReLU or a PReLU.
fn slope(formula: &Formula, [test, yes, no]: [usize; 3]) -> Option<usize> {
    let terms = &formula.terms;
    let (Term::Binary(Binary::Greater, tested, zero), Term::Binary(Binary::Mul, scaled, slope)) =
        (terms[test], terms[no])
    else {
        return None;
    };
    let is_given = matches!(terms[slope], Term::Input(_) | Term::Constant(_));
    ([tested, scaled] == [yes; 2] && terms[zero] == Term::Constant(0.0) && is_given).then_some(slope)
}

/// The instructions, with those first that do not move. The input terms in `copied` are never read in place.
fn translate<V: Vector>(formula: &Formula, blocks: &Blocks, inputs: usize, copied: Terms) -> Vec<Instruction> {
    let mut uses = vec![0; formula.terms.len()];
    formula
        .terms
        .iter()
        .flat_map(|&term| operands(term))
        .chain(formula.results.iter().copied())
        .for_each(|term| uses[term] += 1);
    let (mut instructions, mut moving, mut coordinate) = (Vec::<Instruction>::new(), 0, inputs);
    for (index, &term) in formula.terms.iter().enumerate() {
        let mut reads = set_of(operands(term));
        let mut moves = reads & moving != 0;
        // A chain that only this term reads goes on with it. Otherwise a new one starts.
        let mut link = |choices: &[(usize, Link)]| {
            let extended = choices.iter().find_map(|&(first, link)| {
                let is_private = |other: &Instruction| other.term == first && uses[first] == 1 && other.moves == moves;
                Some((
                    instructions
                        .iter()
                        .position(|other| is_private(other) && matches!(other.action, Action::Chain(..)))?,
                    link,
                ))
            });
            match extended.map(|(position, link)| (instructions.remove(position), link)) {
                Some((Instruction { action: Action::Chain(first, links), reads: earlier, .. }, link)) => {
                    reads |= earlier;
                    // An operation without an operand must still name a place that exists.
                    let link = if matches!(link.0, Operation::Relu) { (link.0, first) } else { link };
                    Action::Chain(first, [links, vec![link]].concat())
                }
                _ => Action::Chain(choices[0].0, vec![choices[0].1]),
            }
        };
        let action = match term {
            Term::Constant(value) => Action::Constant(value),
            Term::Input(input) if blocks.is_dense(input) && copied >> index & 1 == 0 => Action::Dense(input),
            Term::Input(input) => Action::Gather(input),
            Term::Coordinate(_) => {
                coordinate += 1;
                Action::Coordinate(coordinate - 1)
            }
            Term::Unary(Unary::Relu, x) => link(&[(x, (Operation::Relu, x))]),
            Term::Unary(function, x) => Action::Apply(arithmetic::unary::<V>(function), [x; 3]),
            Term::Binary(function, a, b) => match Operation::of(function) {
                [Some(on_a), Some(on_b)] => link(&[(a, (on_a, b)), (b, (on_b, a))]),
                [Some(on_a), None] => link(&[(a, (on_a, b))]),
                [None, _] => Action::Apply(arithmetic::power::<V>(formula.terms[b]), [a, b, b]),
            },
            Term::Select(test, yes, no) => match slope(formula, [test, yes, no]) {
                Some(slope) if uses[test] == 1 && uses[no] == 1 => {
                    instructions.retain(|instruction| instruction.term != test && instruction.term != no);
                    reads = set_of([yes, slope]);
                    Action::Chain(yes, vec![(Operation::Leak, slope)])
                }
                _ => Action::Apply(arithmetic::select::<V>(), [test, yes, no]),
            },
        };
        if let Action::Dense(operand) | Action::Gather(operand) | Action::Coordinate(operand) = action {
            moves = blocks.moves(operand);
        }
        moving |= Terms::from(moves) << index;
        instructions.push(Instruction { term: index, action, reads, output: None, moves });
    }
    instructions.sort_by_key(|instruction| instruction.moves);
    instructions
}

/// Lets instructions write their results in place, and returns the copies that are needed for the others.
fn place_results(
    instructions: &mut [Instruction],
    results: &[usize],
    overwritten: &[Terms],
    narrowings: &[Option<Conversion>],
) -> Vec<(usize, usize)> {
    let mut copies = Vec::new();
    for (output, &result) in results.iter().enumerate() {
        let from_result = instructions.iter().position(|instruction| instruction.term == result).unwrap_or(0);
        let Some((own, later)) = instructions[from_result..].split_first_mut() else { continue };
        let read_later = later.iter().fold(0, |terms, later| terms | later.reads | 1 << later.term);
        let computes = matches!(own.action, Action::Apply(..) | Action::Chain(..));
        if computes && narrowings[output].is_none() && own.output.is_none() && read_later & overwritten[output] == 0 {
            own.output = Some(output);
        } else {
            copies.push((result, output));
        }
    }
    copies
}
