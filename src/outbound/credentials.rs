//! A source's definition together with the value of one of its tokens.

use crate::{
    engine::secrets,
    model::{DefinitionKind, Name, Result, SourceDef},
    providers::Account,
    services::{Services, clock},
    store::definitions,
};

pub(crate) struct Credentials {
    pub source: SourceDef,
    token: Option<String>,
}

impl Credentials {
    /// Loads the source with the secret that its `token` key names.
    pub fn load(services: &Services, source_name: &Name) -> Result<Self> {
        Self::load_with_token(services, source_name, |source| source.token.as_ref())
    }

    /// Loads the source with the secret whose name `get_secret_name` returns.
    pub fn load_with_token(
        services: &Services,
        source_name: &Name,
        get_secret_name: fn(&SourceDef) -> Option<&Name>,
    ) -> Result<Self> {
        let cipher = services.get_or_open_cipher()?;
        services.read(|tx| {
            let definition = definitions::get(tx, DefinitionKind::Source, source_name)?;
            let source = definition.parse_source()?;
            let token = match get_secret_name(&source) {
                Some(secret_name) => Some(secrets::resolve_value(tx, cipher, &definition.owner, secret_name)?),
                None => None,
            };
            Ok(Self { source, token })
        })
    }

    pub fn to_account<'a>(&'a self, services: &'a Services) -> Account<'a> {
        Account { http: &services.http, source: &self.source, token: self.token.as_deref(), now: clock::now() }
    }
}
