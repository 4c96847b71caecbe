//! What a restricted tenant may do. Every name in a grant is a topic pattern.

use crate::config::Problems;
use crate::config::schema::{self, Mode, Text};
use crate::key::split::Split;
use crate::key::template::Template;
use crate::key::{self, KeyBuf};
use crate::matcher::{self, Scratch, TooComplex, Trie, Walk};

/// Grants with `{tenant}` not yet filled in, because the name of a `"*"` tenant is known only at login.
pub type GrantTemplates = Grants<Vec<Template>>;

#[derive(Debug)]
pub struct Grants<P = Trie> {
    pub publish: KeyGrants<P>,
    pub subscribe: KeyGrants<P>,
    pub queues: P,
    pub declare: P,
    pub replies: bool,
    pub mode: Mode,
    pub uses_tenant: bool,
}

#[derive(Debug)]
pub struct KeyGrants<P = Trie> {
    /// One pattern for each grant, in their order.
    exchanges: P,
    grants: Vec<KeyGrant<P>>,
}

/// Its `except` narrows this grant only.
#[derive(Debug)]
struct KeyGrant<P> {
    keys: P,
    except: P,
}

/// Why not every key of some set is granted.
pub enum Gap {
    Key(KeyBuf),
    TooComplex,
}

impl GrantTemplates {
    pub fn compile(section: &schema::Tenant, problems: &mut Problems) -> Self {
        let mut uses_tenant = false;
        let mut patterns = |texts: &[Text]| -> Vec<Template> {
            let parsed = texts
                .iter()
                .filter_map(|text| problems.check(text, Template::parse(text.get_ref(), &["tenant"])));
            parsed.inspect(|template| uses_tenant |= template.uses(0)).collect()
        };
        let every_key = [Text::unplaced("#".to_owned())];
        let [publish, subscribe] = [&section.publish, &section.subscribe].map(|grants| {
            let exchanges =
                grants.iter().flat_map(|grant| patterns(std::slice::from_ref(&grant.exchange))).collect();
            let grant = |grant: &schema::Grant| KeyGrant {
                keys: patterns(grant.keys.as_deref().unwrap_or(&every_key)),
                except: patterns(&grant.except),
            };
            KeyGrants { exchanges, grants: grants.iter().map(grant).collect() }
        });
        let (queues, declare) = (patterns(&section.queues), patterns(&section.declare));
        Self {
            publish,
            subscribe,
            queues,
            declare,
            replies: section.replies,
            mode: section.mode,
            uses_tenant,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.publish.grants.is_empty()
            && self.subscribe.grants.is_empty()
            && self.queues.is_empty()
            && self.declare.is_empty()
    }

    pub fn for_tenant(&self, name: &str) -> Grants {
        let trie = |patterns: &Vec<Template>| {
            Trie::new(patterns.iter().map(|pattern| pattern.fill(&[name.as_bytes()])).zip(0..))
        };
        let [publish, subscribe] = [&self.publish, &self.subscribe].map(|KeyGrants { exchanges, grants }| {
            let grant =
                |grant: &KeyGrant<_>| KeyGrant { keys: trie(&grant.keys), except: trie(&grant.except) };
            KeyGrants { exchanges: trie(exchanges), grants: grants.iter().map(grant).collect() }
        });
        let Self { replies, mode, uses_tenant, .. } = *self;
        Grants {
            publish,
            subscribe,
            queues: trie(&self.queues),
            declare: trie(&self.declare),
            replies,
            mode,
            uses_tenant,
        }
    }
}

impl Grants {
    /// `named` is what [`KeyGrants::naming`] gives for the exchange.
    #[inline(always)]
    pub fn may_publish(&self, exchange: &[u8], named: &[u32], key: &Split, walk: &mut Walk) -> bool {
        (self.replies && exchange.is_empty() && key::is_reply_address(key.key()))
            || self.publish.allow(named, key, walk)
    }
}

impl KeyGrants {
    /// The numbers of the grants for this exchange.
    pub fn naming<'a>(
        &'a self,
        exchange: &[u8],
        scratch: &'a mut Scratch,
    ) -> impl Iterator<Item = u32> + use<'a> {
        self.exchanges.matches(exchange, scratch)
    }

    /// Whether one of the grants with these numbers has the key.
    #[inline(always)]
    pub fn allow(&self, named: &[u32], key: &Split, walk: &mut Walk) -> bool {
        let mut grants = named.iter().map(|&number| &self.grants[number as usize]);
        grants.any(|grant| grant.keys.takes(key, walk) && !grant.except.takes(key, walk))
    }

    /// Whether any grant is for this exchange.
    pub fn mention(&self, exchange: &[u8], scratch: &mut Scratch) -> bool {
        self.exchanges.is_match(exchange, scratch)
    }

    /// The `keys` and the `except` of each grant for this exchange.
    fn tries(&self, exchange: &[u8], scratch: &mut Scratch) -> Vec<&Trie> {
        let grants = self.naming(exchange, scratch).map(|index| &self.grants[index as usize]);
        grants.flat_map(|grant| [&grant.keys, &grant.except]).collect()
    }

    /// Whether every key that `pattern` could match is allowed.
    pub fn cover(&self, exchange: &[u8], pattern: &[u8], scratch: &mut Scratch) -> Result<(), Gap> {
        find_gap(pattern, &self.tries(exchange, scratch), |matched| !grants_hold(matched))
    }

    /// Whether every key that is allowed on `source` is allowed on `destination` too.
    pub fn carry_over(&self, source: &[u8], destination: &[u8], scratch: &mut Scratch) -> Result<(), Gap> {
        let (from, to) = (self.tries(source, scratch), self.tries(destination, scratch));
        let is_lost =
            |matched: &[bool]| grants_hold(&matched[..from.len()]) && !grants_hold(&matched[from.len()..]);
        find_gap(b"#", &[&from[..], &to].concat(), is_lost)
    }
}

/// `matched` follows the order of [`KeyGrants::tries`].
fn grants_hold(matched: &[bool]) -> bool {
    matched.chunks(2).any(|grant| grant == [true, false])
}

fn find_gap(pattern: &[u8], tries: &[&Trie], is_gap: impl Fn(&[bool]) -> bool) -> Result<(), Gap> {
    match matcher::find_key(&Trie::new([(pattern, 0)]), tries, is_gap) {
        Ok(None) => Ok(()),
        Ok(Some(key)) => Err(Gap::Key(key.into())),
        Err(TooComplex) => Err(Gap::TooComplex),
    }
}
