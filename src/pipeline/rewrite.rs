//! The content header of each delivery, and of its return.

use crate::auth::Principal;
use crate::policy::Delivery;
use crate::wire::address::Address;
use crate::wire::content::{BCC, CC, ContentHeader, ORIGINAL_EXCHANGE, ORIGINAL_KEY, Property};
use crate::wire::message::Head;
use crate::wire::table::{self, Value};

#[derive(Default)]
pub struct Rewriter {
    table: Vec<u8>,
    payload: Vec<u8>,
}

impl Rewriter {
    /// The header frame's payload for `delivery`. Whatever needs no change keeps its bytes and its place.
    #[inline(always)]
    pub fn header_for<'a>(
        &'a mut self,
        principal: &Principal,
        published: Address<'_>,
        header: &ContentHeader<'a>,
        delivery: &Delivery,
    ) -> &'a [u8] {
        if !changes_header(principal, header, delivery) {
            return header.payload;
        }
        self.rewrite(principal, published, header, delivery)
    }

    #[inline(never)]
    fn rewrite(
        &mut self,
        principal: &Principal,
        published: Address<'_>,
        header: &ContentHeader<'_>,
        delivery: &Delivery,
    ) -> &[u8] {
        let mut properties = header.properties();
        if changes_table(delivery) {
            rewrite_table(&mut self.table, published, header, delivery);
            properties.set(Property::Headers, &self.table);
        }
        if changes_user(principal, header) {
            properties.set(Property::UserId, principal.login_on(delivery.upstream).user.as_bytes());
        }
        self.payload.clear();
        properties.put(&mut self.payload, header.body_size);
        &self.payload
    }
}

#[inline]
pub fn changes_header(principal: &Principal, header: &ContentHeader<'_>, delivery: &Delivery) -> bool {
    changes_table(delivery) || changes_user(principal, header)
}

#[inline]
fn changes_table(delivery: &Delivery) -> bool {
    delivery.changes_key || delivery.copies.is_some()
}

#[inline]
fn changes_user(principal: &Principal, header: &ContentHeader<'_>) -> bool {
    header.user_id.is_some() && principal.borrows_logins()
}

fn rewrite_table(out: &mut Vec<u8>, published: Address<'_>, header: &ContentHeader<'_>, delivery: &Delivery) {
    out.clear();
    match &delivery.copies {
        None => out.extend_from_slice(header.headers.0),
        Some(copies) => {
            let others = header.headers.entries().filter(|(name, _)| !matches!(*name, CC | BCC));
            others.for_each(|(name, value)| table::put_entry(out, name, value));
            let lists =
                [(CC, &copies.cc), (BCC, &copies.bcc)].into_iter().filter(|(_, keys)| !keys.is_empty());
            lists.for_each(|(name, keys)| table::put_strings(out, name, keys));
        }
    }
    if delivery.changes_key {
        let (mut has_key, mut has_exchange) = (false, false);
        for (name, _) in header.headers.entries() {
            has_key |= name == ORIGINAL_KEY;
            has_exchange |= name == ORIGINAL_EXCHANGE;
        }
        if !has_key {
            table::put_entry(out, ORIGINAL_KEY, Value::string(published.key));
        }
        if !has_exchange {
            table::put_entry(out, ORIGINAL_EXCHANGE, Value::string(published.exchange));
        }
    }
}

/// Undoes the rewriting in a message that came back, and keeps what the broker did to it.
///
/// Only the parts in an [`Origin`](crate::backend::channel::Origin) are taken from `published`, so the result is the
/// same for every publish that the return could be taken for.
pub fn restore(published: &Head, returned: &Head, body_size: u64) -> Head {
    let [Ok(sent), Ok(back)] = [published, returned].map(|head| ContentHeader::parse(head.header())) else {
        return returned.clone();
    };
    let is_rewritten = |name: &[u8]| matches!(name, CC | ORIGINAL_KEY | ORIGINAL_EXCHANGE);
    let kept = back.headers.entries().filter(|(name, _)| !is_rewritten(name) && *name != BCC);
    let (mut headers, mut payload) = (Vec::new(), Vec::new());
    kept.chain(sent.headers.entries().filter(|(name, _)| is_rewritten(name)))
        .for_each(|(name, value)| table::put_entry(&mut headers, name, value));
    let mut properties = back.properties();
    properties.set(Property::Headers, &headers);
    if headers.is_empty() && sent.property(Property::Headers).is_none() {
        properties.unset(Property::Headers);
    }
    sent.user_id.into_iter().for_each(|user| properties.set(Property::UserId, user));
    properties.put(&mut payload, body_size);
    Head::new(published.address().parts(), &payload)
}
