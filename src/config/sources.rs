//! The files that a set of rules came from, so that a change to any of them can be seen.

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::io::Errno;

const MAX_FILE_BYTES: u64 = 256 << 20;

/// Each file's path and a digest of what reading it gave. Equal values mean unchanged files.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sources {
    files: Vec<(PathBuf, u64)>,
    /// Whether a variable or a file that the rules name may be missing.
    pub(super) waives_missing: bool,
    other_folder: Option<PathBuf>,
}

impl Sources {
    pub fn new(waives_missing: bool) -> Self {
        Self { waives_missing, ..Self::default() }
    }

    /// For rules that are compared with those at `other`. A copy from git has no secrets' files beside it, so
    /// a `${file:PATH}` that is missing is looked for there.
    pub fn compared_with(other: &Path) -> Self {
        Self { other_folder: other.parent().map(Path::to_owned), ..Self::new(true) }
    }

    pub(super) fn find(&self, folder: &Path, name: &str) -> PathBuf {
        match &self.other_folder {
            Some(other) if !folder.join(name).exists() => other.join(name),
            _ => folder.join(name),
        }
    }

    /// The file's text, without a byte order mark.
    pub fn read(&mut self, path: &Path) -> io::Result<String> {
        let text = read_text(path);
        self.files.push((path.to_owned(), digest(&text)));
        text
    }

    /// The same files as they are now. They are opened by path, so a swapped link counts as a change.
    pub fn reread(&self) -> Self {
        let look = |(path, before): &(PathBuf, u64)| match read_text(path) {
            // Running out of file descriptors does not mean that the file has changed.
            Err(error) if matches!(Errno::from_io_error(&error), Some(Errno::MFILE | Errno::NFILE)) => {
                (path.clone(), *before)
            }
            text => (path.clone(), digest(&text)),
        };
        Self { files: self.files.iter().map(look).collect(), ..Self::default() }
    }
}

fn digest(text: &io::Result<String>) -> u64 {
    let mut hasher = DefaultHasher::new();
    text.as_ref().map_err(io::Error::kind).hash(&mut hasher);
    hasher.finish()
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut text = io::read_to_string(File::open(path)?.take(MAX_FILE_BYTES + 1))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, "the file is larger than 256 MiB"));
    }
    if text.starts_with('\u{FEFF}') {
        text.remove(0);
    }
    Ok(text)
}
