//! Links: keyway's own confirm-mode connections, one for each upstream and login, shared by many publishers.
//!
//! Publishers get a [`Link`] from the [`registry`]. Behind it, a [`task`] owns the socket.

mod apart;
mod batch;
mod channel;
mod channels;
mod login;
mod pending;
mod registry;
mod task;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::sync::mpsc::error::SendError;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::dial::Dial;
use super::{Backends, Budget, Claim, Failure, LOGIN_LIFETIME, MESSAGE_OVERHEAD, Permit, Purpose, Share};
use crate::config::Upstream;
use crate::metrics::{Delivered, UpstreamMetrics};
use crate::wire::handshake::Login;
use crate::wire::message::Message;
use task::Task;

pub use batch::{Batch, Confirm, Confirms, LinkBroke, OutboundMessage, OutboundMessages, PublishId, Reply};
pub use registry::Links;

/// For each tenant and upstream, however large the budget is.
const MOST_OPTIONAL_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct LinkKey {
    pub upstream: Arc<Upstream>,
    pub login: Login,
    pub vhost: String,
    /// Whether a client brought the login, even if it equals keyway's own.
    pub is_foreign: bool,
    /// Whether that client is on another host.
    pub is_remote: bool,
    /// The tenant, if it has been taken off the link that it would share.
    pub only_for: Option<String>,
}

impl LinkKey {
    fn dial<'a>(&'a self, backends: &'a Backends, purpose: &str) -> Dial<'a> {
        Dial::new(&self.upstream, backends, &self.login, Dial::properties_for(purpose), self.is_remote)
    }
}

enum Request {
    Deliver(Batch),
    Verify(oneshot::Sender<Result<(), Failure>>),
}

/// A handle. The link lives while there is one, but holds a connection only while it is used.
#[derive(Clone)]
pub struct Link {
    /// Messages are bounded by their permits on the budget, and verifications by the requests that wait for them.
    requests: mpsc::UnboundedSender<Request>,
    status: Arc<Status>,
    /// These two are for charging optional copies.
    budget: Arc<Budget>,
    upstream: Arc<Upstream>,
    metrics: Arc<UpstreamMetrics>,
    /// When it was made, if a client brought its login.
    foreign_since: Option<Instant>,
    /// For a handle from [`Link::after`]: what it was sent, until the wait is over.
    held: Option<Arc<Mutex<Option<Vec<Batch>>>>>,
}

/// What a link's task and the rest of keyway tell each other.
#[derive(Default)]
struct Status {
    /// While it is connected: until when its login can be relied on.
    verified_until: Mutex<Option<Instant>>,
    /// Whether it has a connection and nothing to send.
    is_spare: AtomicBool,
    /// The broker is at a limit on connections and a client needs one, so a spare link closes.
    must_make_room: AtomicBool,
    /// The rules no longer have its upstream as it was, so it closes once its messages are settled.
    is_outdated: AtomicBool,
}

impl Link {
    /// Starts the link if `links` has none for `key`. It dials only once it is used.
    pub fn get(links: &Arc<Links>, key: LinkKey) -> Self {
        links.get_or_insert(key, |key| {
            let (sender, requests) = mpsc::unbounded_channel();
            let link = Self {
                requests: sender,
                status: Arc::default(),
                budget: links.backends.budget.clone(),
                upstream: key.upstream.clone(),
                metrics: links.backends.metrics.health.upstream(&key.upstream.name),
                foreign_since: key.is_foreign.then(Instant::now),
                held: None,
            };
            links.tasks.spawn(Task::new(links.clone(), key.clone(), &link, requests).run());
            link
        })
    }

    pub fn send(&self, mut batch: Batch) {
        if batch.messages.iter().any(|copy| copy.is_optional) {
            let share = self.budget.share(Purpose::Mirror(self.upstream.name.clone()), &batch.caller.name);
            let is_dropped =
                |copy: &mut Box<OutboundMessage>| copy.is_optional && !self.charge(&mut copy.message, &share);
            batch.fail_some(
                || Failure::Unavailable("the buffer for optional copies is full".into()),
                is_dropped,
            );
        }
        match self.held.as_ref().map(|held| held.lock()).as_deref_mut() {
            _ if batch.messages.is_empty() => {}
            Some(Some(held)) => held.push(batch),
            _ => self.pass_on(batch),
        }
    }

    /// For an optional copy. False if there is no room, and it is counted as dropped.
    fn charge(&self, message: &mut Message, share: &Arc<Share>) -> bool {
        let mut permit = Permit::new(share.clone());
        let has_room = share.used() < MOST_OPTIONAL_BYTES
            && permit.try_grow(message.size() + MESSAGE_OVERHEAD, Claim::Optional);
        match has_room {
            true => message.body = permit.cover(std::mem::take(&mut message.body)),
            false => self.metrics.deliveries.add(Delivered::Dropped, 1),
        }
        has_room
    }

    fn pass_on(&self, batch: Batch) {
        if let Err(SendError(Request::Deliver(batch))) = self.requests.send(Request::Deliver(batch)) {
            batch.fail(&Failure::shutting_down());
        }
    }

    /// A handle that holds its batches back until `wait` is over.
    pub fn after(self, wait: impl Future<Output = ()> + Send + 'static) -> Self {
        let held = Arc::new(Mutex::new(Some(Vec::new())));
        let waiting = Self { held: Some(held.clone()), ..self.clone() };
        tokio::spawn(async move {
            wait.await;
            // Under the lock, so that no new batch gets in between.
            let mut held = held.lock();
            held.take().into_iter().flatten().for_each(|batch| self.pass_on(batch));
        });
        waiting
    }

    /// A broker remembers what it has allowed on a channel, for as long as that is busy. So under a client's login,
    /// each period has channels of its own, and a withdrawn permission is not lent to new callers for longer.
    pub fn period(&self) -> u64 {
        self.foreign_since.map_or(0, |since| since.elapsed().as_secs() / LOGIN_LIFETIME.as_secs())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.status, &other.status)
    }

    /// Whether the broker accepts the link's login.
    pub async fn verify(&self) -> Result<(), Failure> {
        if self.status.verified_until.lock().is_some_and(|until| Instant::now() < until) {
            return Ok(());
        }
        let (sender, verdict) = oneshot::channel();
        drop(self.requests.send(Request::Verify(sender)));
        verdict.await.unwrap_or_else(|_| Err(Failure::shutting_down()))
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;
    use tokio_util::task::TaskTracker;

    use super::*;
    use crate::metrics::Metrics;
    use crate::net::{Socket, accept};
    use crate::testing::{compile, header_with, panicking_once_at};
    use crate::wire::address::Address;
    use crate::wire::handshake::own_properties;
    use crate::wire::message::Head;
    use crate::wire::method::{Close, Code};

    async fn refuse_every_login(listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            let mut socket = Socket::new(Box::new(stream));
            accept::start(&mut socket, own_properties()).await.unwrap();
            socket.close(&Close::new(Code::ACCESS_REFUSED, "no")).await;
        }
    }

    #[tokio::test]
    async fn after_a_panic_its_publishers_are_told_and_the_link_goes_on() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let rules =
            format!("upstreams.a.urls = ['amqp://{}']\ntenants.acme = {{}}", listener.local_addr().unwrap());
        tokio::spawn(refuse_every_login(listener));
        let (rules, budget) = (compile(&rules).unwrap(), Budget::new(1 << 20));
        let caller = rules.caller("acme").unwrap().unwrap();
        let (upstream, login) = (rules.upstream(caller.home).clone(), Login::new(b"acme", b"").unwrap());
        let key = LinkKey {
            upstream,
            login,
            vhost: "/".into(),
            is_foreign: true,
            is_remote: false,
            only_for: None,
        };
        let links = Links::new(Backends::new(Metrics::new(), budget.clone(), Arc::new(crate::net::Tcp)));
        let link = Link::get(&links, key);
        let (sender, mut news) = mpsc::unbounded_channel();
        let send = || {
            let head = Head::new(Address { exchange: b"e", key: b"k" }, &header_with(&serde_json::json!({})));
            let messages = OutboundMessages::from([Box::new(OutboundMessage {
                message: Message {
                    head,
                    body: Permit::of(budget.share(Purpose::Clients, "acme"), 1).cover(""),
                },
                precision: None,
                has_unchecked_user: false,
                is_optional: false,
                publish_id: Some(PublishId::default()),
                was_sent: false,
            })]);
            let (reply, unsettled) = (Reply::stream(sender.clone(), &messages), TaskTracker::new().token());
            link.send(Batch {
                caller: caller.clone(),
                period: 0,
                is_shared: false,
                timeout: rules.limits.publish_timeout,
                reply,
                messages,
                unsettled,
            });
        };

        let _logging = panicking_once_at("link refused");
        send();
        assert!(news.recv().await.unwrap().is_err());
        send();
        let answers = news.recv().await.unwrap().unwrap();
        assert!(matches!(&answers[0].1, Confirm::Failed(failure) if matches!(**failure, Failure::Login(_))));
        assert_eq!(budget.used(), 0);
    }
}
