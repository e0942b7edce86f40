//! Generates the message types from `onnx.proto`, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=onnx.proto");
    Ok(prost_build::compile_fds(protox::compile(["onnx.proto"], ["."])?)?)
}
