//! The Kubernetes sidecar's memory limit follows from its rules.

use crate::memory::{MIB, formula};
use crate::{text, yaml};

const FOR_RULES: usize = 8 * MIB;

#[test]
fn the_memory_limit_is_the_formula_for_the_limits_in_the_rules() {
    let [config_map, deployment] = yaml("config/kubernetes/sidecar.yaml").try_into().unwrap();
    let rules: toml::Table = text(&config_map["data"]["rules.toml"]).parse().unwrap();
    let limit = |name: &str| rules["limits"][name].as_integer().unwrap() as usize;
    // AMQP and HTTP each have so many connections.
    let bytes = formula(FOR_RULES, limit("max_buffered_bytes"), 2 * limit("max_connections"));
    let sidecar = &deployment["spec"]["template"]["spec"]["initContainers"][0];
    assert_eq!(sidecar["name"], "keyway");
    assert_eq!(sidecar["resources"]["limits"]["memory"], format!("{}Mi", bytes.div_ceil(MIB)));
}
