//! Which vhost the rules are for, and the URL that leads there.

use std::collections::BTreeSet;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

use super::{Options, Warnings};
use crate::config::upstream::check_url;

pub struct ChosenVhost {
    pub vhost: String,
    pub url: Url,
}

impl ChosenVhost {
    /// `exported` has the vhosts that the export names. It, `--vhost` and the URL must agree.
    pub fn choose(
        exported: &BTreeSet<&str>,
        options: &Options,
        warnings: &mut Warnings,
    ) -> Result<Self, String> {
        let given = options.upstream.as_deref().unwrap_or("amqp://localhost:5672");
        check_url(given).map_err(|error| format!("--upstream: {error}"))?;
        let mut url = Url::parse(given).map_err(|error| error.to_string())?;
        if url.password().is_some() && url.set_password(None).and(url.set_username("")).is_ok() {
            warnings.push("the login in --upstream is left out: each client's own goes to the broker".into());
        }

        let listed = || exported.iter().map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ");
        let is_foreign = |name: &str| !exported.is_empty() && !exported.contains(name);
        let vhost = match (options.vhost.clone(), vhost_of(&url)) {
            (Some(name), Some(in_url)) if name != in_url => {
                return Err("--vhost and --upstream name different vhosts; leave it out of the URL".into());
            }
            (Some(name), _) if is_foreign(&name) => {
                return Err(format!("the export has no vhost {name:?}; it has {}", listed()));
            }
            (None, Some(name)) if is_foreign(&name) => {
                return Err(format!("--upstream names a vhost that the export does not have; it has {}", listed()));
            }
            (Some(name), _) | (None, Some(name)) => name,
            (None, None) if exported.len() > 1 => {
                return Err(format!("choose a vhost with --vhost; there are {}", listed()));
            }
            (None, None) => exported.first().map(|name| name.to_string()).unwrap_or_else(|| {
                warnings.push(
                    "the export does not name its vhost, so the rules lead to \"/\"; for another, use --vhost".into(),
                );
                "/".into()
            }),
        };

        if url.has_host() {
            url.set_path(&format!("/{}", utf8_percent_encode(&vhost, NON_ALPHANUMERIC)));
            // A URL drops `.` and `..` from its path, also when they are percent-encoded.
            if vhost_of(&url).as_ref() != Some(&vhost) {
                return Err(format!("a URL cannot name the vhost {vhost:?}"));
            }
        }
        Ok(Self { vhost, url })
    }
}

fn vhost_of(url: &Url) -> Option<String> {
    let name = url.path().strip_prefix('/').filter(|name| !name.is_empty())?;
    Some(percent_decode_str(name).decode_utf8_lossy().into())
}
