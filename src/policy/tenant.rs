//! Who is publishing.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::exchange::{Compiler, Exchanges, OwnExchanges, TenantView};
use super::grants::{GrantTemplates, Grants};
use super::{Snapshot, UpstreamId, Upstreams};
use crate::config::schema::{self, ANYONE, Rate, Rules, Secret, Text};
use crate::config::{Problems, Spanned};
use crate::wire::is_short_name;

const MOST_REMEMBERED: usize = 4096;

/// A tenant with its name filled in. It is valid only with the snapshot that made it.
#[derive(Debug)]
pub struct Caller {
    /// Unique in the process, so that a cached decision is never used for another tenant or snapshot.
    pub id: u64,
    pub name: String,
    pub home: UpstreamId,
    /// `None` if the rules do not list them.
    pub vhosts: Option<Arc<[String]>>,
    pub secret: Option<Secret>,
    pub rate: Option<Rate>,
    /// `None` for an unrestricted tenant.
    pub(super) grants: Option<Grants>,
    pub(super) exchanges: Arc<OwnExchanges>,
}

impl Caller {
    #[inline(always)]
    pub(super) fn view(&self) -> TenantView<'_> {
        TenantView { home: self.home, own: &self.exchanges }
    }
}

/// A login that cannot fill in `{tenant}`: the keys of `acme.eu` or `Acme` would overlap those of `acme`.
#[derive(Debug, thiserror::Error)]
#[error("`{{tenant}}` needs a name that is one plain word which normalizing leaves alone, and `{0}` is not")]
pub struct UnusableName(String);

/// A tenant's section, before it has a name.
#[derive(Debug)]
pub struct Tenant {
    pub home: UpstreamId,
    pub vhosts: Option<Arc<[String]>>,
    pub secret: Option<Secret>,
    rate: Option<Rate>,
    grants: Option<GrantTemplates>,
    exchanges: Arc<OwnExchanges>,
}

#[derive(Debug, Default)]
pub(super) struct Tenants {
    named: HashMap<String, Arc<Caller>>,
    by_secret: HashMap<Secret, Arc<Caller>>,
    anyone: Option<Tenant>,
    /// Recent logins of the `"*"` tenant, so that their grants are not compiled again at each login.
    remembered: Mutex<HashMap<String, Arc<Caller>>>,
    homes: Vec<UpstreamId>,
    any_restricted: bool,
}

impl Tenants {
    pub fn compile(
        rules: &Rules,
        upstreams: &Upstreams,
        compiler: &mut Compiler<'_>,
        problems: &mut Problems,
    ) -> Self {
        let mut tenants = Self::default();
        let mut secret_owners = HashMap::new();
        for (name, section) in &rules.tenants {
            if let Some(secret) = &section.secret
                && let Some(owner) = secret_owners.insert(*secret.get_ref(), name)
            {
                problems.add(secret, format!("tenant `{owner}` has the same secret; each needs its own"));
            }
            let exchanges = compiler.of_tenant(name.get_ref(), section, problems);
            let Some(tenant) = Tenant::compile(name, section, exchanges, upstreams, problems) else {
                continue;
            };
            tenants.homes.push(tenant.home);
            tenants.any_restricted |= tenant.grants.is_some();
            if name.get_ref() == ANYONE {
                tenants.anyone = Some(tenant);
            } else if let Some(caller) =
                problems.check(name, tenant.called(name.get_ref(), &compiler.exchanges))
            {
                tenants.by_secret.extend(caller.secret.map(|secret| (secret, caller.clone())));
                tenants.named.insert(caller.name.clone(), caller);
            }
        }
        tenants.homes.sort_unstable();
        tenants.homes.dedup();
        tenants
    }
}

impl Tenant {
    fn compile(
        name: &Text,
        section: &schema::Tenant,
        exchanges: OwnExchanges,
        upstreams: &Upstreams,
        problems: &mut Problems,
    ) -> Option<Self> {
        let grants = GrantTemplates::compile(section, problems);
        if section.unrestricted && !grants.is_empty() {
            problems.add(name, "`unrestricted` stands in place of the grants; remove one or the other");
        }
        let home = match (&section.home, upstreams.0.len()) {
            (Some(home), _) => upstreams.named(home, problems)?,
            (None, 0) => return None,
            (None, 1) => UpstreamId(0),
            (None, _) => {
                problems.add(name, "there are several upstreams, so this tenant needs a `home`");
                return None;
            }
        };
        if let Some(secret) = &section.secret {
            upstreams.require_login(home, secret, problems);
        }
        let secret = section.secret.as_ref().map(|secret| *secret.get_ref());
        Some(Self {
            home,
            vhosts: section.vhosts.as_ref().map(|vhosts| compile_vhosts(vhosts, problems)),
            secret,
            rate: section.rate,
            grants: (!section.unrestricted).then_some(grants),
            exchanges: exchanges.into(),
        })
    }

    fn called(&self, name: &str, exchanges: &Exchanges) -> Result<Arc<Caller>, UnusableName> {
        let is_plain_word = !matches!(name, "" | "*" | "#") && !name.contains(['.', '\r', '\n']);
        let uses_name = self.grants.as_ref().is_some_and(|grants| grants.uses_tenant)
            || exchanges.use_tenant_name(&self.exchanges);
        if uses_name && !(is_plain_word && exchanges.normalizing_keeps(&self.exchanges, name.as_bytes())) {
            return Err(UnusableName(name.to_owned()));
        }
        let grants = self.grants.as_ref().map(|grants| grants.for_tenant(name));
        static IDS: AtomicU64 = AtomicU64::new(0);
        let id = IDS.fetch_add(1, Ordering::Relaxed);
        Ok(Arc::new(Caller {
            id,
            name: name.to_owned(),
            home: self.home,
            vhosts: self.vhosts.clone(),
            secret: self.secret,
            rate: self.rate,
            grants,
            exchanges: self.exchanges.clone(),
        }))
    }
}

fn compile_vhosts(vhosts: &Spanned<Vec<Text>>, problems: &mut Problems) -> Arc<[String]> {
    if vhosts.get_ref().is_empty() {
        problems.add(vhosts, "with no vhosts the tenant could not connect; list one, or leave `vhosts` out");
    }
    for vhost in vhosts.get_ref().iter().filter(|vhost| !is_short_name(vhost.as_str())) {
        problems.add(vhost, "a vhost is at most 255 bytes long, and holds no NUL");
    }
    vhosts.get_ref().iter().map(|vhost| vhost.get_ref().clone()).collect()
}

impl Snapshot {
    /// The tenant that a login name stands for, if there is one.
    pub fn caller(&self, login: &str) -> Result<Option<Arc<Caller>>, UnusableName> {
        let (None, Some(anyone)) = (self.tenants.named.get(login), &self.tenants.anyone) else {
            return Ok(self.tenants.named.get(login).cloned());
        };
        let mut remembered = self.tenants.remembered.lock();
        if !remembered.contains_key(login) {
            if remembered.len() == MOST_REMEMBERED {
                remembered.clear();
            }
            remembered.insert(login.to_owned(), anyone.called(login, &self.exchanges)?);
        }
        Ok(remembered.get(login).cloned())
    }

    /// The named tenants, without `"*"`.
    pub fn tenant_names(&self) -> impl Iterator<Item = &String> {
        self.tenants.named.keys()
    }

    /// How many tenants are lent keyway's own logins.
    pub fn count_secrets(&self) -> usize {
        self.tenants.by_secret.len()
    }

    pub fn has_tenant(&self, name: &str) -> bool {
        self.tenants.named.contains_key(name)
    }

    /// The `"*"` tenant, if there is one.
    pub fn anyone(&self) -> Option<&Tenant> {
        self.tenants.anyone.as_ref()
    }

    /// For questions about the rules. The name can be left out where they have one tenant.
    pub fn caller_or_only(&self, name: Option<&str>) -> Result<Arc<Caller>, String> {
        let mut names =
            self.tenants.named.keys().map(String::as_str).chain(self.tenants.anyone.as_ref().map(|_| ANYONE));
        let only = names.next().filter(|_| names.next().is_none());
        let login = name.or(only).ok_or("the rules have several tenants, so name one")?;
        match self.caller(login) {
            Err(_) if name.is_none() => Err("the rules use `{tenant}`, so name a tenant".into()),
            found => found
                .map_err(|error| error.to_string())?
                .ok_or_else(|| format!("there is no tenant `{login}`")),
        }
    }

    /// The lookup is by digest, so its timing says nothing about a secret.
    pub fn caller_with_secret(&self, secret: &[u8]) -> Option<&Arc<Caller>> {
        self.tenants.by_secret.get(&Secret::of(secret))
    }

    /// The upstreams that are some tenant's home.
    pub fn homes(&self) -> &[UpstreamId] {
        &self.tenants.homes
    }

    pub fn has_restricted_tenant(&self) -> bool {
        self.tenants.any_restricted
    }
}
