//! What a run writes down: a line for each event if that is asked for, and every panic.

use std::cell::{Cell, RefCell};
use std::fmt::{Arguments, Write};
use std::sync::Once;

use super::clock;

thread_local! {
    static DETAIL: Cell<Detail> = const { Cell::new(Detail::Nothing) };
    static LINES: RefCell<Option<String>> = const { RefCell::new(None) };
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Nothing,
    /// What the clients and brokers say and hear, and keyway's own log.
    Readable,
    /// Also each read and write of keyway's, but not its log, whose ids may count on from run to run.
    Exact,
}

/// Like `format!`, but the arguments are not evaluated unless the run is traced.
macro_rules! note {
    ($($arguments:tt)*) => {
        if $crate::simulator::trace::detail() != $crate::simulator::trace::Detail::Nothing {
            $crate::simulator::trace::write(format_args!($($arguments)*));
        }
    };
}
pub(super) use note;

pub fn detail() -> Detail {
    DETAIL.get()
}

pub fn stop_if_exact() {
    if detail() == Detail::Exact {
        DETAIL.set(Detail::Nothing);
    }
}

pub fn write(line: Arguments<'_>) {
    LINES.with_borrow_mut(|lines| {
        writeln!(lines.get_or_insert_default(), "{:>6} {line}", clock::now()).unwrap()
    });
}

/// Runs `work`, and gives its trace and the panics on this thread, also those that a task has caught.
pub fn record<T>(detail: Detail, work: impl FnOnce() -> T) -> (Option<T>, String, Vec<String>) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            let _thread_is_ending = PANICS
                .try_with(|all| all.borrow_mut().iter_mut().for_each(|all| all.push(panic.to_string())));
            earlier(panic);
        }));
    });
    let _logging = (detail == Detail::Readable).then(|| {
        let log = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_ansi(false);
        tracing::subscriber::set_default(log.without_time().with_target(false).with_writer(|| Log).finish())
    });
    DETAIL.set(detail);
    PANICS.set(Some(Vec::new()));
    let result = crate::panics::survive(work);
    DETAIL.set(Detail::Nothing);
    (result, LINES.take().unwrap_or_default(), PANICS.take().unwrap_or_default())
}

struct Log;

impl std::io::Write for Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        note!("keyway {}", String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
