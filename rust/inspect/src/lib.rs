//! Nets and training runs for people to look at.

pub mod drawing;
pub mod dry_run;
pub mod evaluation;
pub mod finetune;
mod markup;
pub mod quantization;
pub mod report;
mod settings;
pub mod summary;
mod table;
mod units;

use ferrocaffe_engine::{Net, NetLayer};
use ferrocaffe_proto::schema::NetParameter;
pub use markup::printable;

/// The layers of a net that its definition has, in their order: all but the inserted Splits.
fn defined_layers<'n>(definition: &NetParameter, net: &'n Net) -> Vec<&'n NetLayer> {
    let mut defined = definition.layer.iter().peekable();
    net.layers().iter().filter(|layer| defined.next_if(|next| next.name() == layer.name()).is_some()).collect()
}
