//! Generates the message types from the `.proto` files, without `protoc`, and the tables that `descriptor.rs` includes.

use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use protox::prost_reflect::prost::Message;
use protox::prost_reflect::{Cardinality, DescriptorPool, Kind, MessageDescriptor};

fn main() -> Result<(), Box<dyn Error>> {
    let read = |file: &str| {
        println!("cargo::rerun-if-changed={file}");
        fs::read_to_string(file)
    };
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    fs::write(out.join("caffe.proto"), join(&read("caffe.proto")?, &read("forks.proto")?)?)?;
    fs::write(out.join("labels.proto"), read("labels.proto")?)?;
    let descriptors = protox::compile(["caffe.proto", "labels.proto"], [&out])?;
    let pool = DescriptorPool::from_file_descriptor_set(descriptors.clone())?;
    fs::write(out.join("descriptors.rs"), tables(&pool)?)?;
    let mut whole = descriptors.file[0].clone();
    whole.message_type.extend_from_slice(&descriptors.file[1].message_type);
    whole.source_code_info = None;
    fs::write(out.join("descriptor.bin"), whole.encode_to_vec())?;
    prost_build::Config::new().enable_type_names().compile_fds(descriptors)?;
    Ok(())
}

/// One schema of BVLC's and the forks', as the head of `forks.proto` describes it.
fn join(caffe: &str, forks: &str) -> Result<String, Box<dyn Error>> {
    let (mut schema, mut lines) = (caffe.to_owned(), forks.lines());
    let mut messages = String::new();
    while let Some(line) = lines.next() {
        let Some(path) = line.strip_prefix("extend ").and_then(|rest| rest.strip_suffix(" {")) else {
            writeln!(messages, "{line}")?;
            continue;
        };
        let (message, nested) = path.split_once('.').map_or((path, None), |(message, name)| (message, Some(name)));
        let after = |start: usize, text: &str| {
            schema[start..].find(text).map(|at| start + at).ok_or_else(|| format!("caffe.proto has no {path}"))
        };
        let start = after(0, &format!("message {message} {{"))?;
        let end = match nested {
            Some(name) => after(after(start, &format!("enum {name} {{"))?, "\n  }")?,
            None => after(start, "\n}")?,
        };
        let body: Vec<&str> = lines.by_ref().take_while(|line| *line != "}").collect();
        schema.insert_str(end, &format!("\n{}\n", body.join("\n")));
    }
    Ok(schema + &messages)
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
