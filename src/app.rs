//! Wiring: the runtimes, the listeners, reloads and the drain.

mod listener;
mod reload;

use std::ffi::c_long;
use std::io;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use crate::admin::Admin;
use crate::config::schema::Secret;
use crate::metrics::{Metrics, Protocol};
use crate::net::Tcp;
use crate::policy::Snapshot;
use crate::state::AppState;
use listener::Listener;

pub use reload::RulesFile;

const COMPILER_NICENESS: i32 = 10;
/// How long the allocator keeps freed memory. In its usual second, large messages free more than the whole budget.
const PURGE_MILLIS: c_long = 10;
/// A block of this size grows without a copy, and is not kept at all once it is freed.
const LARGE_BLOCK_KIB: c_long = 1024;

pub struct Settings {
    pub amqp: SocketAddr,
    pub http: SocketAddr,
    pub admin: SocketAddr,
    pub admin_token: Option<Secret>,
    pub threads: NonZeroUsize,
}

/// Serves until SIGTERM or SIGINT. Admin, probes and reloads have this thread; messages have their own.
pub fn run(snapshot: Snapshot, file: Option<RulesFile>, settings: &Settings) -> io::Result<()> {
    raise_descriptor_limit();
    keep_memory_near_the_budget();
    let data = data_runtime(settings.threads)?;
    // This runtime's other threads compile rules, at a lower priority than the threads that carry messages.
    let give_way = || _ = rustix::process::nice(COMPILER_NICENESS);
    let control = Builder::new_current_thread().enable_all().on_thread_start(give_way).build()?;
    let result = control.block_on(serve(snapshot, file, settings, &data));
    control.shutdown_background();
    result
}

fn keep_memory_near_the_budget() {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_MILLIS);
    mimalloc::option_set(mimalloc::sys::mi_option_arena_purge_immediate_size, LARGE_BLOCK_KIB);
    mimalloc::option_set(mimalloc::sys::mi_option_remap_threshold, LARGE_BLOCK_KIB);
}

/// An AMQP client takes two descriptors, so the usual soft limit of 1,024 would stop at 500 clients.
fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        tracing::warn!(%error, limit = limit.current, "the limit on open files could not be raised");
    }
}

/// It runs until the process ends. One thread needs no work stealing, and is cheaper without it.
fn data_runtime(threads: NonZeroUsize) -> io::Result<Handle> {
    let runtime = match threads.get() {
        1 => Builder::new_current_thread().enable_all().build()?,
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build()?,
    };
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("data".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

async fn serve(
    snapshot: Snapshot,
    file: Option<RulesFile>,
    settings: &Settings,
    data: &Handle,
) -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut stop_signal = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let hangups = signal(SignalKind::hangup())?;
    let app = AppState::start(snapshot, Metrics::start()?, Arc::new(Tcp));
    let panics = app.metrics.health.panics.clone();
    crate::panics::report(move || panics.inc());

    let [amqp, http] = {
        let _on_data_threads = data.enter();
        [Listener::bind("amqp", settings.amqp)?, Listener::bind("http", settings.http)?]
    };
    let admin = Listener::bind("admin", settings.admin)?;
    tracing::info!(amqp = %amqp.address, http = %http.address, admin = %admin.address, "listening");

    let clients = TaskTracker::new();
    clients.spawn_on(
        amqp.serve_clients(app.clone(), Protocol::Amqp, clients.clone(), crate::frontend::amqp::serve),
        data,
    );
    clients.spawn_on(
        http.serve_clients(app.clone(), Protocol::Http, clients.clone(), crate::frontend::http::serve),
        data,
    );
    let (reloads, requests) = mpsc::channel(16);
    let is_on_loopback = admin.address.ip().is_loopback();
    let runtimes = [data.clone(), Handle::current()];
    let service = Admin { app: app.clone(), reloads, token: settings.admin_token, is_on_loopback, runtimes };
    tokio::spawn(admin.serve_admin(Arc::new(service)));
    file.map(|file| tokio::spawn(reload::keep_current(file, app.clone(), requests, hangups)));

    stop_signal().await;
    tokio::select! {
        () = app.drain(&clients) => {}
        () = stop_signal() => tracing::warn!("stopping at once; unconfirmed publishes get no answer"),
    }
    Ok(())
}
