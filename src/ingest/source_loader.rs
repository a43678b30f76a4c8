//! Loading the current version of a source through the source cache.

use super::source_secrets::load_verification_secrets;
use crate::{
    engine::transaction::ReadTx,
    model::{DefinitionKind, Error, Name, Result},
    services::{Services, compiled_source::CompiledSource, source_cache::SourceWithSecrets},
    store::{SecretCipher, definitions},
};
use std::sync::Arc;

/// Returns the cached entry for `source_name` if it is current. Otherwise loads the source and caches it.
pub(super) fn load_current_source(services: &Services, source_name: &str) -> Result<Arc<SourceWithSecrets>> {
    let source_name: Name = source_name.parse().map_err(|_| build_unknown_source_error())?;
    let cipher = services.get_or_open_cipher()?;
    services.read(|tx| {
        if let Some(entry) = services.source_cache.get(&source_name)
            && is_entry_current(tx, cipher, &entry)
        {
            return Ok(entry);
        }
        services.source_cache.remove(&source_name);

        let definition =
            definitions::find(tx, DefinitionKind::Source, &source_name)?.ok_or_else(build_unknown_source_error)?;
        let source = CompiledSource::load(tx, &source_name)?;
        let secrets = load_verification_secrets(tx, cipher, &definition, &source.def);
        let entry = Arc::new(SourceWithSecrets { source, secrets });
        services.source_cache.insert(entry.clone());
        Ok(entry)
    })
}

fn is_entry_current(tx: &ReadTx<'_>, cipher: &SecretCipher, entry: &SourceWithSecrets) -> bool {
    if entry.source.stamp != tx.catalog.meta.stamp {
        return false;
    }
    if entry.secrets.is_ok() {
        return true;
    }
    // An error in `entry.secrets` stays cached only while loading the secrets still fails.
    definitions::get(tx, DefinitionKind::Source, &entry.source.name)
        .and_then(|definition| load_verification_secrets(tx, cipher, &definition, &entry.source.def))
        .is_err()
}

fn build_unknown_source_error() -> Error {
    Error::not_found("no source has this URL").with_hint("`flowtrig source list` shows each URL")
}
