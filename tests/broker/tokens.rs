//! With OAuth 2 on the broker, a token's own name picks its tenant.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::amqp::{Amqp, Options, message};
use crate::support::node::Node;
use crate::support::process::Keyway;

/// As long as a block of SHA-256, so that HMAC takes it as it is.
const KEY: [u8; 64] = [b'k'; 64];

fn token(subject: &str) -> String {
    let expiry = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() + 600;
    let scopes = ["read", "write", "configure"].map(|right| format!("rabbitmq.{right}:*/*/*"));
    let parts = [
        json!({"alg": "HS256", "kid": "k"}),
        json!({"sub": subject, "aud": ["rabbitmq"], "exp": expiry, "scope": scopes}),
    ];
    let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let keyed = |pad: u8, text: &[u8]| Sha256::digest([&KEY.map(|byte| byte ^ pad), text].concat());
    format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(keyed(0x5c, &keyed(0x36, signed.as_bytes()))))
}

#[test]
fn the_login_name_beside_a_token_counts_for_nothing() {
    let node = Node::start(
        "auth_backends.1 = internal\nauth_backends.2 = rabbit_auth_backend_oauth2\nauth_oauth2.resource_server_id = rabbitmq",
        "rabbitmq_auth_backend_oauth2",
    );
    let key = BASE64_URL_SAFE_NO_PAD.encode(KEY);
    let key = format!(r#"#{{<<"kty">>=><<"oct">>,<<"alg">>=><<"HS256">>,<<"k">>=><<"{key}">>}}"#);
    node.ctl(&format!(
        r#"eval application:set_env(rabbitmq_auth_backend_oauth2,key_config,[{{signing_keys,#{{<<"k">>=>{{map,{key}}}}}}}])."#
    ));
    let mut direct = node.broker.with_queue("own", "#");
    let keyway = Keyway::start(&format!(
        "upstreams.a.urls = ['amqp://{}']\ntenants.'*'.publish = [{{ exchange = 'own', keys = ['{{tenant}}'] }}]",
        node.broker.0
    ));

    let acme = token("acme");
    for name in ["", "acme", "globex"] {
        let login = format!("{name}:{acme}");
        let mut client = keyway.client(&login).confirming();
        client.publish_acked(message("own", "acme", ""), 1);
        client.publish([message("own", "globex", "")]);
        assert!(client.refusal().contains("tenant 'acme' may not publish"));
        assert_eq!(["own/acme", "own/globex"].map(|it| keyway.publish(&login, it, "").status), [200, 403]);
    }
    let bearer = |token: &str, path| {
        keyway.post(keyway.http, path, &[("authorization", &format!("Bearer {token}"))], b"").status
    };
    assert_eq!(["/v1/publish/own/acme", "/v1/publish/own/globex"].map(|it| bearer(&acme, it)), [200, 403]);

    let lookalike = token("globex") + "x";
    node.ctl(&format!("change_password zoe {lookalike}"));
    assert!(Amqp::connect(keyway.amqp, &format!("zoe:{lookalike}"), Options::default()).is_err());
    assert_eq!(bearer(&lookalike, "/v1/publish/own/globex"), 401);
    assert!(direct.drain("own").iter().all(|message| message.key == "acme"));
    assert!(!keyway.logs().contains(&acme));
}
