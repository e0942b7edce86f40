//! The messages of `onnx.proto`, and ways to make them.

include!(concat!(env!("OUT_DIR"), "/onnx.rs"));

/// Element types.
pub const FLOAT: i32 = 1;
pub const UINT8: i32 = 2;
pub const INT8: i32 = 3;
pub const INT64: i32 = 7;
pub const BOOL: i32 = 9;

impl Attribute {
    fn of_kind(name: &str, kind: i32) -> Self {
        Self { name: name.to_owned(), kind, ..Self::default() }
    }

    pub fn float(name: &str, value: f32) -> Self {
        Self { f: Some(value), ..Self::of_kind(name, 1) }
    }

    pub fn int(name: &str, value: usize) -> Self {
        Self { i: Some(value as i64), ..Self::of_kind(name, 2) }
    }

    pub fn text(name: &str, value: &str) -> Self {
        Self { s: Some(value.to_owned()), ..Self::of_kind(name, 3) }
    }

    pub fn graph(name: &str, value: Graph) -> Self {
        Self { g: Some(value), ..Self::of_kind(name, 5) }
    }

    pub fn ints(name: &str, values: impl IntoIterator<Item = usize>) -> Self {
        Self { ints: values.into_iter().map(|value| value as i64).collect(), ..Self::of_kind(name, 7) }
    }
}

impl ValueInfo {
    pub fn floats(name: String, dims: Option<Vec<Dimension>>) -> Self {
        let tensor_type = TensorType { elem_type: FLOAT, shape: dims.map(|dim| TensorShape { dim }) };
        Self { name, value_type: ValueType { tensor_type } }
    }
}
