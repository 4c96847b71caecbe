//! What a tenant in report mode would be refused is counted. That it is refused nothing is a part of being invisible.

use super::causes;
use crate::simulator::clock::NEVER;
use crate::simulator::history::{History, Publish};
use crate::simulator::rules::Tenant;

pub fn check(history: &History, broken: &mut Vec<String>) {
    let is_outside =
        |publish: &Publish, time| !history.rules_at(time).grants(Tenant::Trial, &publish.message);
    let publishes =
        || history.publishes.iter().filter(|publish| history.sender(publish).tenant == Tenant::Trial);
    let least = publishes().filter(|it| !it.arrivals.is_empty() && is_outside(it, it.started_at - 1)).count();
    let channels =
        history.channels.iter().filter(|channel| history.clients[channel.client].tenant == Tenant::Trial);
    let requests =
        channels.flat_map(|it| &it.requests).filter_map(|it| causes::queue_of(&it.request)).count();
    let most = publishes().filter(|publish| is_outside(publish, NEVER)).count() + requests;
    let (reported, enforced) = (refusals(history, "report"), refusals(history, "enforce"));
    if !(least..=most).contains(&reported) || enforced > 0 {
        broken.push(format!(
            "refusals are miscounted: {reported} reported, not {least} to {most}; {enforced} enforced"
        ));
    }
}

pub fn refusals(history: &History, mode: &str) -> usize {
    let labels = ["tenant=\"trial\"", "reason=\"forbidden\"", &format!("mode=\"{mode}\"")];
    let series = history.metrics.lines().filter(|line| line.starts_with("keyway_refused_total{"));
    let series = series.filter(|line| labels.iter().all(|label| line.contains(label)));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum()
}
