//! A decision in words, for a message that is described in JSON.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Caller, Decision, Delivery, Scratch, Snapshot};
pub use crate::config::schema::Outcome;
use crate::key::text;
use crate::wire::address::Address;
use crate::wire::content::{ContentHeader, Properties, Property};
use crate::wire::json::OwnedTable;

#[derive(Debug, Deserialize)]
pub struct Question {
    pub tenant: Option<String>,
    pub exchange: String,
    pub routing_key: String,
    pub headers: Option<OwnedTable>,
}

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub outcome: Outcome,
    pub routing_key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip)]
    pub code: Option<&'static str>,
    pub deliveries: Vec<Explained>,
    /// What rules in report mode would refuse it for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reported: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Explained {
    pub upstream: String,
    #[serde(flatten)]
    pub target: Target,
    pub routing_key: String,
    /// The keys that renames add to its `BCC`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bcc: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub optional: bool,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Target {
    Exchange(String),
    Queue(String),
}

impl Explanation {
    pub fn turned_away(routing_key: String, login: &str) -> Self {
        let reason = Some(format!("no tenant takes the login '{login}'"));
        Self {
            outcome: Outcome::Refused,
            routing_key,
            reason,
            code: None,
            deliveries: Vec::new(),
            reported: Vec::new(),
        }
    }
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.target {
            Target::Queue(name) => write!(f, "{}: queue {name:?}", self.upstream),
            Target::Exchange(name) => {
                write!(f, "{}: exchange {name:?} with key {:?}", self.upstream, self.routing_key)
            }
        }?;
        if !self.bcc.is_empty() {
            write!(f, " and BCC {:?}", self.bcc)?;
        }
        f.write_str(if self.optional { ", optional" } else { "" })
    }
}

impl Snapshot {
    pub fn explain_deliveries(&self, decision: &Decision) -> Vec<Explained> {
        let explained = |(delivery, to): (&Delivery, Address<'_>)| Explained {
            upstream: self.upstream(delivery.upstream).name.clone(),
            target: if delivery.is_to_queue {
                Target::Queue(text(to.key))
            } else {
                Target::Exchange(text(to.exchange))
            },
            routing_key: text(to.key),
            bcc: decision.added_keys(delivery).iter().map(|key| text(key)).collect(),
            optional: delivery.is_optional,
        };
        decision.addressed().map(explained).collect()
    }

    /// The error says what is wrong with the question.
    pub fn explain(&self, question: &Question, scratch: &mut Scratch) -> Result<Explanation, String> {
        self.answer(question, scratch).map(|(_, decision)| self.describe(&decision))
    }

    pub fn answer(
        &self,
        question: &Question,
        scratch: &mut Scratch,
    ) -> Result<(Arc<Caller>, Decision), String> {
        let caller = self.caller_or_only(question.tenant.as_deref())?;
        let (mut payload, mut properties) = (Vec::new(), Properties::default());
        if let Some(headers) = &question.headers {
            properties.set(Property::Headers, &headers.0);
        }
        properties.put(&mut payload, 0);
        let header = ContentHeader::parse(&payload).map_err(|error| error.to_string())?;
        let address =
            Address { exchange: question.exchange.as_bytes(), key: question.routing_key.as_bytes() };
        let mut decision = Decision::default();
        self.decide(&caller, address, &header, scratch, &mut decision);

        Ok((caller, decision))
    }

    pub fn describe(&self, decision: &Decision) -> Explanation {
        Explanation {
            outcome: decision.outcome(),
            code: decision.refusal.as_ref().map(|refusal| refusal.reason().name()),
            routing_key: text(&decision.key),
            reason: decision.refusal.as_ref().map(ToString::to_string),
            deliveries: self.explain_deliveries(decision),
            reported: decision.reported().map(ToString::to_string).collect(),
        }
    }
}
