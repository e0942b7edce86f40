//! An ONNX graph under construction, and the notation in which layers add to it.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::{Add, Div, Mul, Sub};

use crate::schema::{self, Attribute, FLOAT, INT64, Node, Tensor, ValueInfo};

/// Hands out each name once.
#[derive(Default)]
pub struct Names {
    taken: HashSet<String>,
    /// For each wish, the last suffix tried.
    suffixes: HashMap<String, usize>,
}

impl Names {
    /// In ONNX an empty name means that there is no value.
    pub fn fresh(&mut self, wish: &str) -> String {
        let wish = if wish.is_empty() { "unnamed" } else { wish };
        let (mut name, suffix) = (wish.to_owned(), self.suffixes.entry(wish.to_owned()).or_insert(1));
        while !self.taken.insert(name.clone()) {
            *suffix += 1;
            name = format!("{wish}_{suffix}");
        }
        name
    }
}

#[derive(Default)]
pub struct Graph(RefCell<Parts>);

#[derive(Default)]
struct Parts {
    names: Names,
    values: Vec<String>,
    nodes: Vec<Node>,
    initializers: Vec<Tensor>,
    /// The layer after which new nodes and values are named.
    layer: String,
}

#[derive(Clone, Copy)]
pub struct Value<'g> {
    pub graph: &'g Graph,
    index: usize,
}

impl Graph {
    pub fn enter(&self, layer: &str) {
        self.0.borrow_mut().layer = layer.to_owned();
    }

    /// A value that nothing defines yet, under this name if that is free.
    pub fn declare(&self, wish: &str) -> Value<'_> {
        let name = self.0.borrow_mut().names.fresh(wish);
        self.named(name)
    }

    /// In place of an optional input.
    pub fn omitted(&self) -> Value<'_> {
        self.named(String::new())
    }

    fn named(&self, name: String) -> Value<'_> {
        let values = &mut self.0.borrow_mut().values;
        values.push(name);
        Value { graph: self, index: values.len() - 1 }
    }

    fn part_of_layer(&self, role: &str) -> Value<'_> {
        let wish = format!("{}/{role}", self.0.borrow().layer);
        self.declare(&wish)
    }

    pub fn constant(&self, role: &str, shape: &[usize], data_type: i32, raw_data: Vec<u8>) -> Value<'_> {
        let (value, dims) = (self.part_of_layer(role), shape.iter().map(|&size| size as i64).collect());
        let tensor = Tensor { dims, data_type, name: value.name(), raw_data };
        self.0.borrow_mut().initializers.push(tensor);
        value
    }

    pub fn floats(&self, role: &str, shape: &[usize], values: &[f32]) -> Value<'_> {
        self.constant(role, shape, FLOAT, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn scalar(&self, value: f32) -> Value<'_> {
        self.floats("number", &[], &[value])
    }

    pub fn signed(&self, values: &[i64]) -> Value<'_> {
        self.constant("integers", &[values.len()], INT64, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    pub fn integers(&self, values: impl IntoIterator<Item = usize>) -> Value<'_> {
        self.signed(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>())
    }

    pub fn node_with_outputs(
        &self,
        operator: &str,
        inputs: &[Value<'_>],
        attributes: &[Attribute],
        count: usize,
    ) -> Vec<Value<'_>> {
        let outputs: Vec<Value<'_>> = (0..count).map(|_| self.part_of_layer(operator)).collect();
        let [input, output] = [inputs, &outputs].map(|values| values.iter().map(Value::name).collect::<Vec<_>>());
        let node =
            Node { name: output[0].clone(), input, output, op_type: operator.into(), attribute: attributes.into() };
        self.0.borrow_mut().nodes.push(node);
        outputs
    }

    pub fn node(&self, operator: &str, inputs: &[Value<'_>], attributes: &[Attribute]) -> Value<'_> {
        self.node_with_outputs(operator, inputs, attributes, 1)[0]
    }

    pub fn concat<'g>(&'g self, parts: &[Value<'g>], axis: usize) -> Value<'g> {
        if let [only] = parts { *only } else { self.node("Concat", parts, &[Attribute::int("axis", axis)]) }
    }

    /// The body of a loop, as an attribute. It may read values from around it.
    pub fn body<'g>(&'g self, inputs: usize, write: impl FnOnce(&[Value<'g>]) -> Vec<Value<'g>>) -> Attribute {
        let first = self.0.borrow().nodes.len();
        let inputs: Vec<Value<'_>> = (0..inputs).map(|_| self.part_of_layer("argument")).collect();
        // No two outputs may be the same value.
        let outputs: Vec<Value<'_>> = write(&inputs).into_iter().map(|value| value.apply("Identity")).collect();
        let [input, output] =
            [inputs, outputs].map(|values| values.iter().map(|value| ValueInfo::floats(value.name(), None)).collect());
        let (name, node) = (self.part_of_layer("body").name(), self.0.borrow_mut().nodes.split_off(first));
        Attribute::graph("body", schema::Graph { node, name, initializer: Vec::new(), input, output })
    }

    /// The nodes and constants that the outputs need. Each output is a value and the declared one that it is to be.
    pub fn finish(&self, outputs: &[(Value<'_>, Value<'_>)]) -> schema::Graph {
        let mut renamed = HashMap::new();
        for (value, declared) in outputs {
            let name = value.name();
            let is_computed = self.0.borrow().nodes.iter().any(|node| node.output.contains(&name));
            let name = if is_computed && !renamed.contains_key(&name) { name } else { value.apply("Identity").name() };
            renamed.insert(name, declared.name());
        }
        let mut needed: HashSet<String> = renamed.values().cloned().collect();
        let Parts { nodes, mut initializers, .. } = self.0.take();
        let mut kept = Vec::new();
        for mut node in nodes.into_iter().rev() {
            let mut used = Vec::new();
            rename(&mut node, &renamed, &mut used);
            if node.output.iter().any(|name| needed.contains(name)) {
                needed.extend(used);
                kept.push(node);
            }
        }
        kept.reverse();
        initializers.retain(|tensor| needed.contains(&tensor.name));
        schema::Graph { node: kept, initializer: initializers, ..schema::Graph::default() }
    }
}

/// Renames values in a node and its bodies, and lists those that they read.
fn rename(node: &mut Node, renamed: &HashMap<String, String>, used: &mut Vec<String>) {
    for name in node.input.iter_mut().chain(&mut node.output) {
        if let Some(new) = renamed.get(name) {
            name.clone_from(new);
        }
    }
    used.extend(node.input.iter().cloned());
    let bodies = node.attribute.iter_mut().filter_map(|attribute| attribute.g.as_mut());
    bodies.flat_map(|body| &mut body.node).for_each(|inner| rename(inner, renamed, used));
}

impl<'g> Value<'g> {
    pub fn name(&self) -> String {
        self.graph.0.borrow().values[self.index].clone()
    }

    /// An operator whose first input is this value.
    pub fn then(self, operator: &str, others: &[Value<'g>], attributes: &[Attribute]) -> Self {
        self.graph.node(operator, &[&[self], others].concat(), attributes)
    }

    pub fn apply(self, operator: &str) -> Self {
        self.then(operator, &[], &[])
    }

    pub fn with(self, operator: &str, other: Value<'g>) -> Self {
        self.then(operator, &[other], &[])
    }

    pub fn cast(self, element: i32) -> Self {
        self.then("Cast", &[], &[Attribute::int("to", element as usize)])
    }

    /// A size of 0 keeps the one that is there, and -1 takes the rest.
    pub fn reshape(self, sizes: &[i64]) -> Self {
        self.with("Reshape", self.graph.signed(sizes))
    }

    pub fn unsqueeze(self, axis: usize) -> Self {
        self.with("Unsqueeze", self.graph.integers([axis]))
    }

    pub fn squeeze(self, axis: usize) -> Self {
        self.with("Squeeze", self.graph.integers([axis]))
    }

    /// As a matrix whose columns are the axes from this one on.
    pub fn flatten(self, axis: usize) -> Self {
        self.then("Flatten", &[], &[Attribute::int("axis", axis)])
    }

    pub fn transpose(self, order: impl IntoIterator<Item = usize>) -> Self {
        self.then("Transpose", &[], &[Attribute::ints("perm", order)])
    }

    /// Negative bounds count from the end, and those beyond it mean the end.
    pub fn slice(self, axis: usize, start: i64, end: i64) -> Self {
        self.then("Slice", &[start, end, axis as i64].map(|number| self.graph.signed(&[number])), &[])
    }

    pub fn reversed(self, axis: usize) -> Self {
        self.then("Slice", &[-1, i64::MIN, axis as i64, -1].map(|number| self.graph.signed(&[number])), &[])
    }

    /// The floats from 0 up to the size of an axis.
    pub fn positions(self, axis: usize) -> Self {
        let [start, end, step] = [self.graph.integers([0]), self.sizes([axis]), self.graph.integers([1])];
        self.graph.node("Range", &[start, end, step].map(|bound| bound.squeeze(0)), &[]).cast(FLOAT)
    }

    /// A comparison such as `Less`, as 1 or 0.
    pub fn is(self, comparison: &str, other: Self) -> Self {
        self.with(comparison, other).cast(FLOAT)
    }

    pub fn split(self, axis: usize, parts: usize) -> Vec<Self> {
        self.graph.node_with_outputs("Split", &[self], &[Attribute::int("axis", axis)], parts)
    }

    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.then("Gather", &[indices], &[Attribute::int("axis", axis)])
    }

    /// The sizes of some axes, as integers along one axis.
    pub fn sizes(self, axes: impl IntoIterator<Item = usize>) -> Self {
        self.apply("Shape").gather(0, self.graph.integers(axes))
    }

    /// One of the `Reduce` operators. The axes stay, with size 1, if they are to be `kept`.
    pub fn reduce(self, operator: &str, axes: impl IntoIterator<Item = usize>, kept: bool) -> Self {
        let (axes, keep): (Vec<usize>, _) = (axes.into_iter().collect(), Attribute::int("keepdims", kept.into()));
        match operator {
            // In this operator set, only the sum takes its axes as an input.
            "ReduceSum" => self.then(operator, &[self.graph.integers(axes)], &[keep]),
            _ => self.then(operator, &[], &[keep, Attribute::ints("axes", axes)]),
        }
    }

    /// `before` and `after` have one number for each axis.
    pub fn pad(self, before: &[usize], after: &[usize], value: f32) -> Self {
        let pads = [before, after].concat();
        if pads.iter().all(|&pad| pad == 0) {
            return self;
        }
        self.then("Pad", &[self.graph.integers(pads), self.graph.scalar(value)], &[])
    }

    pub fn clip(self, low: f32, high: f32) -> Self {
        self.then("Clip", &[low, high].map(|bound| self.graph.scalar(bound)), &[])
    }

    pub fn power(self, exponent: f32) -> Self {
        match exponent {
            1.0 => self,
            2.0 => self * self,
            0.5 => self.apply("Sqrt"),
            _ => self.with("Pow", self.graph.scalar(exponent)),
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $neutral:literal),*) => {$(
        impl $operator for Value<'_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with(stringify!($operator), other)
            }
        }

        impl $operator<f32> for Value<'_> {
            type Output = Self;

            fn $method(self, number: f32) -> Self {
                if number == $neutral { self } else { self.$method(self.graph.scalar(number)) }
            }
        }
    )*};
}

operators!(Add add 0.0, Sub sub 0.0, Mul mul 1.0, Div div 1.0);
