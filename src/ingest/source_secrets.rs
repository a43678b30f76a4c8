//! The secrets that verify a source's deliveries.

use crate::{
    engine::{self, transaction::ReadTx},
    model::{Definition, Duration, Error, Result, SecretOwner, SourceDef},
    providers,
    services::source_cache::VerificationSecret,
    store::{SecretCipher, secrets},
};

/// The name of a source's generated secret, under [`SecretOwner::Source`].
pub(crate) const CURRENT_SECRET_NAME: &str = "current";
/// The name of the secret that the last rotation replaced, under [`SecretOwner::Source`].
pub(crate) const PREVIOUS_SECRET_NAME: &str = "previous";
/// How long a replaced secret stays valid.
const ROTATION_GRACE_PERIOD: Duration = Duration::from_days(1);

fn load_current_secret(
    tx: &ReadTx<'_>,
    cipher: &SecretCipher,
    definition: &Definition,
    source: &SourceDef,
) -> Result<String> {
    let Some(secret_name) = &source.secret else {
        let generated_secret =
            secrets::find(tx, cipher, &SecretOwner::Source(definition.name.clone()), CURRENT_SECRET_NAME)?;
        return generated_secret
            .map(|(value, _)| value)
            .ok_or_else(|| Error::refused(format!("source {} has no secret yet", definition.name)));
    };
    engine::secrets::resolve_value(tx, cipher, &definition.owner, secret_name)
}

/// Returns the source's current secret and, after a rotation, its previous one.
pub(super) fn load_verification_secrets(
    tx: &ReadTx<'_>,
    cipher: &SecretCipher,
    definition: &Definition,
    source: &SourceDef,
) -> Result<Vec<VerificationSecret>> {
    if !providers::is_secret_required(source) {
        return Ok(Vec::new());
    }
    let previous_secret =
        secrets::find(tx, cipher, &SecretOwner::Source(definition.name.clone()), PREVIOUS_SECRET_NAME)?;
    let current_value = load_current_secret(tx, cipher, definition, source)?;
    let mut verification_secrets =
        vec![VerificationSecret { value: current_value, expires_at: tx.now + Duration::FOREVER }];
    if let Some((value, rotated_at)) = previous_secret {
        verification_secrets.push(VerificationSecret { value, expires_at: rotated_at + ROTATION_GRACE_PERIOD });
    }
    Ok(verification_secrets)
}
