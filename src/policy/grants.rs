//! What a restricted tenant may do. Every name in a grant is a topic pattern.

use crate::config::Problems;
use crate::config::schema::{self, Text};
use crate::key::template::Template;
use crate::matcher::{Scratch, Trie};

/// Grants as written: `{tenant}` is still open, because `"*"` learns its name at login.
#[derive(Debug)]
pub struct GrantTemplates {
    publish: Vec<KeyGrant<Patterns>>,
    queues: Patterns,
    pub uses_tenant: bool,
}

#[derive(Debug)]
pub struct Grants {
    publish: Vec<KeyGrant<Trie>>,
    queues: Trie,
}

type Patterns = Vec<Template>;

#[derive(Debug)]
struct KeyGrant<P> {
    exchange: P,
    keys: P,
    except: P,
}

impl GrantTemplates {
    pub fn compile(section: &schema::Tenant, problems: &mut Problems) -> Self {
        let mut uses_tenant = false;
        let mut patterns = |texts: &[Text]| -> Patterns {
            let parsed = texts
                .iter()
                .filter_map(|text| problems.check(text, Template::parse(text.get_ref(), &["tenant"])));
            parsed.inspect(|template| uses_tenant |= template.uses(0)).collect()
        };
        let every_key = [Text::new(0..0, "#".to_owned())];
        let publish = (section.publish.iter())
            .map(|grant| KeyGrant {
                exchange: patterns(std::slice::from_ref(&grant.exchange)),
                keys: patterns(grant.keys.as_deref().unwrap_or(&every_key)),
                except: patterns(&grant.except),
            })
            .collect();
        Self { publish, queues: patterns(&section.queues), uses_tenant }
    }

    pub fn for_tenant(&self, name: &str) -> Grants {
        let trie = |patterns: &Patterns| {
            Trie::new(patterns.iter().map(|pattern| (pattern.fill(&[name.as_bytes()]), 0)))
        };
        let key_grant = |grant: &KeyGrant<Patterns>| KeyGrant {
            exchange: trie(&grant.exchange),
            keys: trie(&grant.keys),
            except: trie(&grant.except),
        };
        Grants { publish: self.publish.iter().map(key_grant).collect(), queues: trie(&self.queues) }
    }
}

impl Grants {
    /// An `except` narrows its own grant only.
    pub fn may_publish(&self, exchange: &[u8], key: &[u8], scratch: &mut Scratch) -> bool {
        self.publish.iter().any(|grant| {
            grant.exchange.is_match(exchange, scratch)
                && grant.keys.is_match(key, scratch)
                && !grant.except.is_match(key, scratch)
        })
    }

    pub fn may_use_queue(&self, queue: &[u8], scratch: &mut Scratch) -> bool {
        self.queues.is_match(queue, scratch)
    }
}
