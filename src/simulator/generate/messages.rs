//! The messages of a scenario. The words of a key decide where it goes and how it fares.

use crate::simulator::choices::Choices;
use crate::simulator::codec::{Header, Message};
use crate::simulator::rules::Tenant;

/// Which kinds of message a scenario has.
pub struct Messages {
    exchanges: Vec<&'static str>,
    /// Each with its chance in a key, in percent.
    words: Vec<(&'static str, usize)>,
    sizes: Vec<usize>,
    has_mistakes: bool,
    has_copies: bool,
    is_republished: bool,
    twins_percent: usize,
    /// For each service.
    last: Vec<Option<Message>>,
}

impl Messages {
    /// Without `may_be_large`, no body is larger than a frame.
    pub fn choose(services: usize, may_be_large: bool, choices: &mut Choices<'_>) -> Self {
        let has_mistakes = choices.percent(25);
        let mut exchanges = vec!["local", "local", "local", "relayed", "relayed", "plain", "by-format"];
        exchanges.retain(|_| choices.percent(55));
        exchanges.push(choices.pick(&["local", "relayed"]));
        let usual = [
            ("kept", 50),
            ("home", 45),
            ("far", 60),
            ("red", 50),
            ("inbox", 15),
            ("mirror", 25),
            ("full", 12),
        ];
        let mut words =
            Vec::from_iter(usual.into_iter().filter(|word| word.0 == "kept" || choices.percent(30 + word.1)));
        words.extend(has_mistakes.then_some(("void", 5)));
        let mut sizes = vec![0, 4, 4, 4, 30];
        sizes.extend(choices.percent(40).then_some([700, 700, 1100]).into_iter().flatten());
        sizes.extend((has_mistakes && choices.percent(30)).then_some(1300));
        sizes.extend(
            (may_be_large && choices.percent(15)).then_some([9000, 30_000, 30_000]).into_iter().flatten(),
        );
        let (has_copies, twins_percent) = (choices.percent(45), choices.pick(&[0, 10, 50]));
        Self {
            exchanges,
            words,
            sizes,
            has_mistakes,
            has_copies,
            is_republished: choices.percent(15),
            twins_percent,
            last: vec![None; services],
        }
    }

    /// With `stays_home`, its keys lead to no other upstream.
    pub fn next(
        &mut self,
        service: usize,
        tenant: Tenant,
        stays_home: bool,
        choices: &mut Choices<'_>,
    ) -> Message {
        let mut message = match self.last[service].take().filter(|_| choices.percent(self.twins_percent)) {
            // The brokers get the same address and body again.
            Some(last) if choices.percent(50) => last,
            Some(last) => Message { key: spell(&last.key, &last.exchange, choices), ..last },
            None => {
                let is_mistake = self.is_mistake(tenant, choices);
                let exchange =
                    choices.pick(if is_mistake { &["private", "missing"] } else { &self.exchanges[..] });
                let key = spell(&self.key(tenant, stays_home, choices), exchange, choices);
                let body = vec![choices.pick(b"aab"); choices.pick(&self.sizes)];
                Message { exchange: exchange.into(), key, body, ..Message::default() }
            }
        };
        // A twin may keep its `CC`, in another spelling. The rest of its headers are its own.
        let kept = message.header("CC").cloned().filter(|_| choices.percent(70));
        message.headers.clear();
        if let Some(Header::Keys(keys)) = &kept {
            message
                .headers
                .push(("CC".into(), Header::Keys(vec![spell(&keys[0], &message.exchange, choices)])));
        }
        // With these, keyway adds none of its own, and two spellings of a key reach the broker alike.
        if self.is_republished {
            message.headers.push(("x-original-routing-key".into(), Header::Text("first.key".into())));
            message.headers.push(("x-original-exchange".into(), Header::Text("first".into())));
        }
        if message.exchange == "by-format" || choices.percent(15) {
            message.headers.push(("format".into(), Header::Text(choices.pick(&["pdf", "zip"]).into())));
        }
        for (name, chance) in [("CC", if kept.is_some() { 0 } else { 15 }), ("BCC", 35)] {
            if self.has_copies && choices.percent(chance) {
                let key = spell(&self.key(tenant, stays_home, choices), &message.exchange, choices);
                message.headers.push((name.into(), Header::Keys(vec![key])));
            }
        }
        let is_impostor = tenant == Tenant::Acme && self.is_mistake(tenant, choices);
        message.user_id = (is_impostor || choices.percent(5))
            .then(|| if is_impostor { "ops" } else { tenant.name() }.into());
        self.last[service].insert(message).clone()
    }

    fn is_mistake(&self, tenant: Tenant, choices: &mut Choices<'_>) -> bool {
        (self.has_mistakes || tenant == Tenant::Trial) && choices.percent(4)
    }

    fn key(&self, tenant: Tenant, stays_home: bool, choices: &mut Choices<'_>) -> String {
        let mut words = vec![if self.is_mistake(tenant, choices) { "other" } else { tenant.name() }];
        words.extend(choices.percent(8).then_some("old"));
        words.extend(self.words.iter().filter(|word| choices.percent(word.1)).map(|word| word.0));
        words.retain(|word| !(stays_home && ["far", "mirror", "void"].contains(word)));
        words.join(".")
    }
}

/// One of the spellings that the exchange normalizes to the same key.
fn spell(key: &str, exchange: &str, choices: &mut Choices<'_>) -> String {
    match choices.below(if matches!(exchange, "local" | "relayed" | "by-format") { 5 } else { 1 }) {
        3 => key.to_ascii_uppercase(),
        4 => key.replace('.', "/"),
        _ => key.to_ascii_lowercase().replace('/', "."),
    }
}
