//! The query string of `/v1/publish` and `/v1/batch`.

use super::Problem;

#[derive(Default)]
pub struct Options {
    pub mandatory: Option<bool>,
    pub vhost: Option<String>,
}

impl Options {
    pub fn parse(query: Option<&str>) -> Result<Self, Problem> {
        let mut options = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
            match &*name {
                "vhost" => options.vhost = Some(value.into()),
                "mandatory" => {
                    let flag = value
                        .parse()
                        .map_err(|_| Problem::bad_request("`mandatory` is `true` or `false`"))?;
                    options.mandatory = Some(flag);
                }
                _ => {
                    return Err(Problem::bad_request(format!(
                        "unknown parameter `{name}`; there are `mandatory` and `vhost`"
                    )));
                }
            }
        }
        Ok(options)
    }
}
