//! `keyway suggest`.

use std::process::ExitCode;

use clap::Args;

use super::Error;
use super::admin::Admin;

#[derive(Args)]
pub struct Suggest {
    #[command(flatten)]
    admin: Admin,
}

impl Suggest {
    pub fn execute(self) -> Result<ExitCode, Error> {
        let rules = std::io::read_to_string(self.admin.get("/v1/suggest", &[])?)?;
        rules
            .lines()
            .filter_map(|line| line.strip_prefix("# Incomplete: "))
            .for_each(|gap| eprintln!("warning: incomplete: {gap}"));
        std::io::Write::write_all(&mut std::io::stdout(), rules.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}
