//! The bodies of a request and of its reply, which keep the request's [`Ticket`] and tell its account what they take.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::account::{Account, Ticket};

type Polled<E> = Poll<Option<Result<Frame<Bytes>, E>>>;

pub struct RequestBody {
    incoming: Incoming,
    /// `None` if the connection's allowance covers the request.
    ticket: Option<Arc<Ticket>>,
    /// Whether frames may be waiting for it.
    is_busy: bool,
}

pub struct ReplyBody<B> {
    pub body: B,
    pub ticket: Option<Arc<Ticket>>,
    /// The request counts as under way for as long as its reply streams.
    pub _under_way: Arc<()>,
}

impl RequestBody {
    #[inline]
    pub fn new(incoming: Incoming, ticket: Option<Arc<Ticket>>) -> Self {
        let mut body = Self { incoming, ticket, is_busy: false };
        body.set_busy(!body.is_end_stream());
        body
    }

    /// `None` for the usual request over HTTP/1.1.
    pub fn account(&self) -> Option<&Arc<Account>> {
        Some(&self.ticket.as_ref()?.account)
    }

    /// Whether there is no room for the request. It has lost its headers.
    pub fn is_refused(&self) -> bool {
        self.ticket.as_ref().is_some_and(|ticket| ticket.is_refused)
    }

    #[inline]
    fn set_busy(&mut self, is_busy: bool) {
        if let Some(ticket) = &self.ticket
            && std::mem::replace(&mut self.is_busy, is_busy) != is_busy
        {
            ticket.account.note_busy_body(is_busy);
        }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    #[inline]
    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<hyper::Error> {
        let polled = Pin::new(&mut self.incoming).poll_frame(cx);
        if let Some(account) = self.account() {
            let data = if let Poll::Ready(Some(Ok(frame))) = &polled { frame.data_ref() } else { None };
            data.filter(|data| !data.is_empty()).into_iter().for_each(|data| account.note_taken(data.len()));
            let is_busy = data.is_some() && !self.is_end_stream();
            self.set_busy(is_busy);
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.incoming.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming.size_hint()
    }
}

impl Drop for RequestBody {
    fn drop(&mut self) {
        while self.is_busy {
            let _counted = Pin::new(&mut *self).poll_frame(&mut Context::from_waker(Waker::noop()));
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for ReplyBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    #[inline]
    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<B::Error> {
        let polled = Pin::new(&mut self.body).poll_frame(cx);
        let Some(ticket) = &self.ticket else { return polled };
        polled.map_ok(|frame| {
            frame.map_data(|data| Bytes::from_owner(Unwritten { data, _ticket: ticket.clone() }))
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The library keeps a stream, and this, until the caller has made room for it.
struct Unwritten {
    data: Bytes,
    _ticket: Arc<Ticket>,
}

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
