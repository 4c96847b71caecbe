//! The rules in `dashboards/alerts.yml`.

use crate::prometheus::promtool;

const RULES: &str = include_str!("../../dashboards/alerts.yml");
const CASES: &str = include_str!("../../dashboards/alerts.test.yml");

#[test]
fn the_rules_are_valid_and_quote_no_label() {
    assert!(promtool("check rules alerts.yml", "").contains("rules found"));
    assert!(!RULES.contains("{{"), "an annotation is a template, and labels are clients' text");
}

#[test]
fn every_alert_fires_and_stays_quiet_when_it_should() {
    assert!(promtool("test rules alerts.test.yml", "").contains("SUCCESS"));
    let alerts: Vec<_> = RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert!(!alerts.is_empty());
    for alert in alerts {
        assert!(CASES.contains(&format!("exp_annotations: &{alert}\n")), "{alert} never fires");
        assert!(CASES.contains(&format!("alertname: {alert}, exp_alerts: []")), "{alert} is never quiet");
    }
}
