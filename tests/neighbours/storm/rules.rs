//! The rules of a run. They leave every limit at its default.

use super::Stage;
use crate::support::broker::url;

pub const BYSTANDER: &str = "bystander:b";
/// Never reads, or never finishes what it sends.
pub const HOARDER: &str = "hoarder:h";
/// Its home is the blocked broker.
pub const STUCK: &str = "stuck:s";
/// Publishes to the broker that is down.
pub const LOST: &str = "lost:l";
/// Publishes much, over the link that the bystander uses.
pub const BULK: &str = "bulk:k";
/// Is restricted, and sends what is costly to check or closes a link.
pub const ODD: &str = "odd:o";
/// Those above, and `"*"` for the guests.
pub const TENANTS: usize = 7;

/// Enough that old rules would show in memory, if idle connections kept them.
const ROUTES: usize = 4000;
const DECLARED: usize = 1000;
/// Without the few that are written out.
pub const BINDINGS: usize = ROUTES + DECLARED;

/// Editions differ in one binding, and never in `declare`.
pub fn text(stage: &Stage, edition: usize) -> String {
    let list = |count, item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(",\n");
    let routes = list(ROUTES, |n| format!("{{ key = 'a{n}.*.b.#', to = {{ queue = 'sink' }} }}"));
    let declared = list(DECLARED, |n| {
        format!("{{ source = 'amq.direct', destination = 'declared', routing_key = 'k{n}' }}")
    });
    let (healthy, blocked, down) =
        (url(stage.healthy.broker.0), url(stage.blocked.broker.0), url(stage.down));
    let mirror_address = stage.mirror.address;
    format!(
        r#"
        listen.admin_token = "admin"

        [upstreams]
        healthy.urls = ["{healthy}"]
        healthy.declare = {{ queues = [{{ name = "declared" }}], bindings = [{declared}] }}
        # The same broker under another name, so that `healthy` is reached over a link.
        beside.urls = ["{healthy}"]
        blocked.urls = ["{blocked}"]
        down.urls = ["{down}"]
        mirror.urls = ["amqp://keyway:stale@{mirror_address}/%2F"]

        [tenants]
        bystander = {{ secret = "b", home = "healthy", publish = [{{ exchange = "calm" }}] }}
        hoarder = {{ secret = "h", home = "healthy", unrestricted = true }}
        stuck = {{ secret = "s", home = "blocked", unrestricted = true }}
        lost = {{ secret = "l", home = "healthy", unrestricted = true }}
        bulk = {{ secret = "k", home = "beside", unrestricted = true }}
        "*" = {{ home = "beside", unrestricted = true }}

        [tenants.odd]
        secret = "o"
        home = "beside"
        publish = [{{ exchange = "to-stream" }}, {{ exchange = "mirrored" }}]
        subscribe = [{{ exchange = "amq.topic", keys = ["odd.#"] }}]

        [exchanges]
        calm.normalize = ["lowercase"]
        stuck.normalize = ["lowercase"]
        to-sink = {{ type = "fanout", bindings = [{{ to = {{ upstream = "healthy", queue = "sink" }} }}] }}
        to-stream = {{ type = "fanout", bindings = [{{ to = {{ upstream = "healthy", queue = "stream" }} }}] }}
        to-down = {{ type = "fanout", bindings = [{{ to = {{ upstream = "down", queue = "sink" }} }}] }}

        [exchanges.mirrored]
        type = "fanout"
        bindings = [{{ to = {{ queue = "sink" }} }}, {{ to = {{ upstream = "mirror", queue = "sink" }}, optional = true }}]

        [exchanges.routed]
        type = "topic"
        bindings = [{{ key = "edition.{edition}", to = {{ upstream = "beside", queue = "sink" }} }}, {routes}]
        "#
    )
}
