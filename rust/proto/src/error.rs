use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::encoding;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// The operating system refused to read or write `path`.
    Io { path: PathBuf, source: io::Error },
    /// The content is wrong; the text names the file and the cause.
    Format(String),
    /// Memory ran out; nothing is known to be wrong with the content.
    OutOfMemory(String),
}

impl Error {
    /// For `map_err`: blames an I/O error on `path`.
    pub fn io(path: &Path) -> impl FnOnce(io::Error) -> Error + '_ {
        move |source| Error::Io { path: path.to_owned(), source }
    }

    /// A format error in the file or stream called `source`.
    pub fn format(source: impl fmt::Display, cause: impl fmt::Display) -> Error {
        Error::Format(format!("{source}: {cause}"))
    }

    /// Restates a format error from its text. Any other stays as it is.
    pub(crate) fn restate(self, restate: impl FnOnce(String) -> Error) -> Error {
        if let Error::Format(cause) = self { restate(cause) } else { self }
    }
}

/// The parsers of wire bytes give causes, to which their callers add the file's name.
impl From<String> for Error {
    fn from(cause: String) -> Error {
        Error::Format(cause)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::Io { path, source } if path.to_string_lossy().contains(char::is_control) => write!(
                f,
                "{path:?}: {source} (in a prototxt a backslash starts an escape: write paths with / or with \\\\)"
            ),
            Error::Io { path, source } => {
                let name = encoding::string(path.as_os_str().as_encoded_bytes());
                write!(f, "{}: {source}", encoding::readable(&name))?;
                if matches!(source.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidFilename)
                    && encoding::has_raw_bytes(&name)
                {
                    f.write_str(" (the name is not valid UTF-8: save the file that gives it as UTF-8)")?;
                }
                Ok(())
            }
            Error::Format(message) | Error::OutOfMemory(message) => f.write_str(&encoding::readable(message)),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Error::Io { source, .. } => Some(source),
            Error::Format(_) | Error::OutOfMemory(_) => None,
        }
    }
}
