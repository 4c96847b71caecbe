//! The rules file: reading it, its schema, and errors that point into it.

mod deserializer;
mod diagnostic;
pub mod emit;
mod expand;
mod host_list;
pub mod import;
mod parse;
pub mod schema;
mod snippet;
mod sources;
mod spanned;
mod tls;
pub mod topology;
mod upstream;

use std::path::Path;
use std::time::Instant;

use sha2::{Digest, Sha256};

use crate::wire::LARGEST_BODY;

pub use diagnostic::{Diagnostics, Problems, did_you_mean};
pub use sources::Sources;
pub use spanned::Spanned;
pub use tls::ListenerTls;
pub use upstream::{Endpoint, Upstream};

/// A parsed rules file. It keeps its text, so that later checks can name a line too.
#[derive(Debug)]
pub struct Config {
    pub rules: schema::Rules,
    pub listener_tls: Option<ListenerTls>,
    /// In the order of `rules.upstreams`.
    pub upstreams: Vec<Upstream>,
    /// What is wrong so far. Compiling adds its own findings, so that all are told at once.
    pub problems: Problems,
    pub started: Instant,
    name: String,
    text: String,
}

impl Config {
    /// `sources` learns of every file that was read, also when loading fails.
    pub fn load(path: &Path, sources: &mut Sources) -> Result<Self, Diagnostics> {
        let name = path.display().to_string();
        let text = sources.read(path).map_err(|error| Diagnostics::whole(&name, error))?;
        Self::parse(name, text, path.parent().unwrap_or(path), sources)
    }

    /// For rules that are in no file. Errors call them `name`.
    pub fn of_text(name: &str, text: &str) -> Result<Self, Diagnostics> {
        Self::parse(name.to_owned(), text.to_owned(), Path::new(""), &mut Sources::default())
    }

    /// Files that the rules name are looked for in `folder`.
    fn parse(name: String, text: String, folder: &Path, sources: &mut Sources) -> Result<Self, Diagnostics> {
        let started = Instant::now();
        let mut problems = Problems::default();
        let Some(rules) = parse::parse(&text, &mut expand::Expander { folder, sources }, &mut problems)
        else {
            return Err(problems.locate(&name, &text));
        };
        let mut loader = tls::Loader { folder, sources, problems: &mut problems };
        let listener_tls = rules.listen.tls.as_ref().and_then(|section| loader.listener(section));
        let upstreams = rules
            .upstreams
            .iter()
            .map(|(name, section)| Upstream::load(name, section, &mut loader))
            .collect();
        Ok(Self { rules, listener_tls, upstreams, problems, started, name, text })
    }

    /// The rules behind `--upstream URL`: one broker, and every login passed on to it.
    pub fn observing(url: &str) -> Result<Self, Diagnostics> {
        let name = "--upstream";
        upstream::check_url(url).map_err(|error| Diagnostics::whole(name, error))?;
        let url = emit::string(url);
        let text = format!(
            "limits.max_message_bytes = {LARGEST_BODY}\nupstreams.default.urls = [{url}]\ntenants.'*'.unrestricted = true\n"
        );
        Self::of_text(name, &text)
    }

    pub fn line_of(&self, offset: usize) -> usize {
        diagnostic::line_and_column(&self.text, offset).0
    }

    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// The first four bytes of the text's SHA-256.
    pub fn hash(&self) -> u64 {
        Sha256::digest(&self.text)[..4].iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
    }

    pub fn locate(&self, problems: Problems) -> Diagnostics {
        problems.locate(&self.name, &self.text)
    }
}
