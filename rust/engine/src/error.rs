//! The one error type of the engine and its backends.

use std::fmt;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong. Bindings choose an exception class by this, never by the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A caller's argument, a setting or a value in a blob is out of range.
    InvalidArgument,
    /// A net or solver definition makes no sense.
    Definition,
    /// Shapes do not fit together, or exceed a limit.
    Shape,
    /// A file cannot be read, parsed or written.
    File,
    /// A device is missing, unusable or has failed.
    Device,
    /// Host or device memory ran out. A smaller request may succeed.
    OutOfMemory,
    /// The call is not possible in the object's present state.
    State,
    /// A queue is full. The same request may succeed later.
    Overloaded,
    /// A fault in Ferrocaffe itself.
    Internal,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Says where the failure happened: `place: message`.
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { kind: self.kind, message: format!("{place}: {}", self.message) }
    }
}

impl From<ferrocaffe_proto::Error> for Error {
    fn from(error: ferrocaffe_proto::Error) -> Self {
        use ferrocaffe_proto::Error::{Io, OutOfMemory};
        let kind = match &error {
            OutOfMemory(_) => ErrorKind::OutOfMemory,
            Io { source, .. } if source.kind() == std::io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::File,
        };
        Self::new(kind, error.to_string())
    }
}

/// Makes an [`Error`] of the named kind from a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] of the named kind unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error!($kind, $($message)+));
        }
    };
}
