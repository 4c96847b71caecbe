//! Imports between the top-level modules point down the table in `ARCHITECTURE.md`, and no sibling modules
//! import each other in a circle.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

const SRC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Any module's unit tests may use it. It does not exist outside them.
const TEST_SUPPORT: &str = "testing";

/// Bounds the steps that resolving one path may take.
const MOST_HOPS: usize = 24;

/// The parts of a path, such as `crate::key::Split`.
type Names = Vec<String>;

/// The modules of the table, from the top.
fn table() -> Vec<&'static str> {
    let (_, section) = include_str!("../../ARCHITECTURE.md").split_once("\n## Modules\n").unwrap();
    let lines = section.lines().take_while(|line| !line.starts_with("## "));
    lines.filter_map(|line| line.strip_prefix("| `")?.split('`').next()).collect()
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}

/// Each file below the crate's root, with the path of its module.
fn modules() -> Vec<(PathBuf, Names)> {
    let with_module = |file: PathBuf| {
        let relative = file.strip_prefix(SRC).unwrap().with_extension("");
        let parts = relative.iter().map(|part| part.to_str().unwrap().to_owned());
        let module: Vec<_> = parts.filter(|part| part != "mod").collect();
        (module != ["lib"] && module != ["main"]).then_some((file, module))
    };
    rust_files(Path::new(SRC)).into_iter().filter_map(with_module).collect()
}

fn tokens(stream: TokenStream) -> Vec<TokenTree> {
    stream.into_iter().collect()
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

fn after_colons(tokens: &[TokenTree]) -> Option<&[TokenTree]> {
    match tokens {
        [first, second, rest @ ..] if is_punct(first, ':') && is_punct(second, ':') => Some(rest),
        _ => None,
    }
}

/// The paths that `tokens` start with, each with the name that a `use` would give it. Braces make several.
fn paths(tokens: &[TokenTree], mut path: Names) -> Vec<(Names, String)> {
    match tokens {
        [TokenTree::Group(group), ..] if group.delimiter() == Delimiter::Brace => {
            let branches = self::tokens(group.stream());
            let branches = branches.split(|token| is_punct(token, ',')).filter(|branch| !branch.is_empty());
            branches.flat_map(|branch| paths(branch, path.clone())).collect()
        }
        [word, rest @ ..] => {
            if word.to_string() != "self" || path.is_empty() {
                path.push(word.to_string());
            }
            match (after_colons(rest), rest) {
                (Some(rest), _) => paths(rest, path),
                (_, [TokenTree::Ident(word), alias, ..]) if word == "as" => vec![(path, alias.to_string())],
                _ => vec![(path.clone(), path.pop().unwrap())],
            }
        }
        [] => Vec::new(),
    }
}

#[derive(Default)]
struct Module {
    /// Every path in its code, as written.
    paths: BTreeSet<Names>,
    /// What its `use` items bring in, by name. The name of a glob is `*`.
    uses: Vec<(Names, String)>,
    defined: BTreeSet<String>,
}

/// The modules of a crate, inline ones too, by their paths.
#[derive(Default)]
struct Crate(BTreeMap<Names, Module>);

impl Crate {
    fn of(files: impl IntoIterator<Item = (Names, String)>) -> Self {
        let mut this = Self::default();
        for (module, source) in files {
            this.read(&module, &tokens(source.parse().unwrap()));
        }
        this
    }

    fn read(&mut self, module: &[String], code: &[TokenTree]) {
        const DEFINING: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];
        self.0.entry(module.into()).or_default();
        for (at, token) in code.iter().enumerate() {
            let this = self.0.get_mut(module).unwrap();
            match (&code[..at], token) {
                ([.., TokenTree::Ident(word), name], TokenTree::Group(group)) if word == "mod" => {
                    self.read(&[module, &[name.to_string()]].concat(), &tokens(group.stream()));
                }
                // The rest of a path, which was read from its start.
                ([.., first, second], _) if is_punct(first, ':') && is_punct(second, ':') => {}
                ([.., TokenTree::Ident(word)], _) if word == "use" => {
                    let uses = paths(&code[at..], Names::new());
                    this.paths.extend(uses.iter().map(|(path, _)| path.clone()));
                    this.uses.extend(uses);
                }
                (_, TokenTree::Group(group)) => self.read(module, &tokens(group.stream())),
                ([.., word @ TokenTree::Ident(_)], name) if DEFINING.contains(&&*word.to_string()) => {
                    this.defined.insert(name.to_string());
                }
                // A lone word in lower case is most often a variable, which may share a module's name.
                (_, TokenTree::Ident(word))
                    if after_colons(&code[at + 1..]).is_some()
                        || word.to_string().starts_with(char::is_uppercase) =>
                {
                    this.paths.extend(paths(&code[at..], Names::new()).into_iter().map(|(path, _)| path));
                }
                _ => {}
            }
        }
    }

    /// The modules that `path` passes through from `start`, following `use` items. `None` if it leaves the crate.
    fn resolve(&self, start: &[String], path: &[String], hops: usize) -> Option<Vec<Names>> {
        let [name, rest @ ..] = path else { return Some(vec![start.into()]) };
        // Globs can lead back to where they started.
        let hops = hops.checked_sub(1)?;
        let (child, empty) = ([start, &path[..1]].concat(), Module::default());
        let module = self.0.get(start).unwrap_or(&empty);
        let used_as =
            |name: &str| Vec::from_iter(module.uses.iter().filter(|it| it.1 == name).map(|it| &it.0));
        let mut passed = match name.as_str() {
            "crate" => self.resolve(&[], rest, hops)?,
            "super" => self.resolve(start.split_last()?.1, rest, hops)?,
            "self" => self.resolve(start, rest, hops)?,
            "*" => Vec::new(),
            _ if self.0.contains_key(&child) => self.resolve(&child, rest, hops).unwrap_or(vec![child]),
            _ if module.defined.contains(name) => Vec::new(),
            _ => {
                let named = used_as(name).into_iter().map(|used| [used, rest].concat());
                let globbed = used_as("*").into_iter().map(|used| [&used[..used.len() - 1], path].concat());
                let mut candidates = named.chain(globbed).filter(|it| it[0] != *name);
                candidates.find_map(|path| self.resolve(start, &path, hops))?
            }
        };
        passed.push(start.into());
        Some(passed)
    }

    /// Each use of one module by its sibling, or by a module inside that sibling, with an example.
    fn sibling_imports(&self, is_counted: impl Fn(&Names) -> bool) -> BTreeMap<(Names, Names), String> {
        let mut imports = BTreeMap::new();
        for (from, module) in self.0.iter().filter(|(from, _)| is_counted(from)) {
            for path in &module.paths {
                for to in self.resolve(from, path, MOST_HOPS).unwrap_or_default() {
                    if let Some(fork) = from.iter().zip(&to).position(|(a, b)| a != b) {
                        let example = format!("{} uses `{}`", from.join("::"), path.join("::"));
                        imports.insert((from[..=fork].into(), to[..=fork].into()), example);
                    }
                }
            }
        }
        imports
    }

    /// The imports that are part of a circle. Unit tests may use any module.
    fn circles(&self) -> Vec<String> {
        let imports =
            self.sibling_imports(|module| !module.iter().any(|it| it == "tests" || it == TEST_SUPPORT));
        let leads_back = |(from, to): &(Names, Names)| {
            let (mut seen, mut pending) = (BTreeSet::new(), vec![to]);
            while let Some(at) = pending.pop() {
                pending.extend(imports.keys().filter(|it| it.0 == *at && seen.insert(&it.1)).map(|it| &it.1));
            }
            seen.contains(from)
        };
        let circular = imports.iter().filter(|(import, _)| leads_back(import));
        circular.map(|((_, to), example)| format!("{example}, from {}", to.join("::"))).collect()
    }
}

fn keyway() -> Crate {
    Crate::of(modules().into_iter().map(|(file, module)| (module, fs::read_to_string(file).unwrap())))
}

fn crate_of(files: &[(&str, &str)]) -> Crate {
    Crate::of(
        files.iter().map(|(path, code)| (path.split("::").map(String::from).collect(), code.to_string())),
    )
}

#[test]
fn the_table_lists_exactly_the_top_level_modules() {
    let in_source: BTreeSet<_> = modules().into_iter().map(|(_, module)| module[0].clone()).collect();
    let in_table: BTreeSet<_> = table().into_iter().map(String::from).collect();
    let on_one_side: Vec<_> = in_source.symmetric_difference(&in_table).collect();
    assert!(on_one_side.is_empty(), "only one of src/ and ARCHITECTURE.md has {on_one_side:?}");
}

#[test]
fn imports_point_down_the_table() {
    let table = table();
    let mut upward = Vec::new();
    for ((from, to), example) in keyway().sibling_imports(|_| true) {
        let mut allowed = table.iter().skip_while(|name| **name != from[0]);
        if to[0] != TEST_SUPPORT && !allowed.any(|name| *name == to[0]) {
            upward.push(example);
        }
    }
    assert!(upward.is_empty(), "these do not point down the table:\n{}", upward.join("\n"));
}

#[test]
fn sibling_modules_form_no_circle() {
    let circles = keyway().circles();
    assert!(circles.is_empty(), "these imports form circles:\n{}", circles.join("\n"));
}

#[test]
fn every_way_to_write_an_import_is_seen() {
    let source = r#"
        use crate::a::Thing;
        use crate::{b, c::{Thing, inner}};
        use super::{sibling, super::d};
        /// crate::unused
        pub(crate) fn run() { println!("crate::unused {}", crate::e::VALUE + super::super::f::VALUE) }
        mod tests { use super::super::sibling; use super::super::super::g; }
    "#;
    let mut files =
        Vec::from(["a", "b", "c", "d", "e", "f", "g", "unused", "x", "x::sibling"].map(|it| (it, "")));
    files.push(("x::y", source));
    let imports = crate_of(&files).sibling_imports(|_| true);
    let used = Vec::from_iter(imports.keys().map(|(_, to)| to.join("::")));
    assert_eq!(used, ["a", "b", "c", "d", "e", "f", "g", "x::sibling"]);
}

#[test]
fn a_circle_is_seen_behind_re_exports() {
    for (parent, code, is_circle) in [
        ("", "use super::a::A;", true),
        ("", "fn f() { crate::p::a::A::new() }", true),
        ("", "mod inner { use super::super::a; }", true),
        ("pub use a::A;", "use super::A;", true),
        ("use self::a::{A as Other};", "use crate::p::Other;", true),
        ("pub use a::*;", "use super::A;", true),
        ("use a::A;", "use super::*; struct Holder(A);", true),
        ("use a::A;", "use crate::p; struct Holder(p::A);", true),
        ("use a::A; struct Own(A);", "use super::Own;", false),
        ("use a::A;", "mod tests { use super::super::A; }", false),
    ] {
        let a = "use super::b; pub struct A;";
        let files = [("p", parent), ("p::a", a), ("p::b", "use super::c;"), ("p::c", code)];
        assert_eq!(crate_of(&files).circles().len(), if is_circle { 3 } else { 0 }, "{parent} {code}");
    }
}
