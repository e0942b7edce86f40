//! Generates the message types from the `.proto` files, without `protoc`, and the tables that `descriptor.rs` includes.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;

use protox::prost_reflect::{Cardinality, DescriptorPool, Kind, MessageDescriptor};

fn main() -> Result<(), Box<dyn Error>> {
    let files = ["caffe.proto", "labels.proto"];
    files.iter().for_each(|file| println!("cargo::rerun-if-changed={file}"));
    let descriptors = protox::compile(files, ["."])?;
    let pool = DescriptorPool::from_file_descriptor_set(descriptors.clone())?;
    std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("descriptors.rs"), tables(&pool)?)?;
    prost_build::Config::new().enable_type_names().compile_fds(descriptors)?;
    Ok(())
}

fn tables(pool: &DescriptorPool) -> Result<String, Box<dyn Error>> {
    let messages: Vec<MessageDescriptor> = pool.all_messages().collect();
    let mut code = String::from("&[\n");
    for message in &messages {
        writeln!(code, "MessageType {{ name: {:?}, fields: &[", message.name())?;
        let mut fields: Vec<_> = message.fields().collect();
        fields.sort_by_key(|field| field.number());
        for field in fields {
            let label = match field.cardinality() {
                _ if field.is_packed() => "Packed",
                Cardinality::Optional => "Optional",
                Cardinality::Required => "Required",
                Cardinality::Repeated => "Repeated",
            };
            let (name, number, kind) = (field.name(), field.number(), kind(field.kind(), &messages)?);
            writeln!(code, "Field {{ name: {name:?}, number: {number}, label: Label::{label}, kind: Kind::{kind} }},")?;
        }
        code.push_str("] },\n");
    }
    Ok(code + "]")
}

fn kind(kind: Kind, messages: &[MessageDescriptor]) -> Result<String, Box<dyn Error>> {
    Ok(match kind {
        Kind::Double => "Double".into(),
        Kind::Float => "Float".into(),
        Kind::Int32 => "Int32".into(),
        Kind::Int64 => "Int64".into(),
        Kind::Uint32 => "Uint32".into(),
        Kind::Bool => "Bool".into(),
        Kind::String => "String".into(),
        Kind::Bytes => "Bytes".into(),
        Kind::Enum(values) => {
            let pairs: Vec<_> = values.values().map(|value| (value.name().to_owned(), value.number())).collect();
            format!("Enum(&{pairs:?})")
        }
        Kind::Message(message) => {
            format!("Message({})", messages.iter().position(|known| *known == message).ok_or("unknown message")?)
        }
        other => return Err(format!("the text format does not handle {other:?} fields").into()),
    })
}
