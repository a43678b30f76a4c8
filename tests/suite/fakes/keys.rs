//! RSA key pairs, generated once for each run of the suite.

use aws_lc_rs::{
    encoding::AsDer,
    rsa::{KeyPair, KeySize, PublicKeyComponents},
    signature::KeyPair as _,
};
use base64::{Engine, prelude::*};
use std::sync::LazyLock;

pub struct TestRsaKey {
    pub pem: String,
    /// The public modulus, in base64url as in a JSON Web Key.
    pub modulus: String,
    pub exponent: String,
}

pub static RSA_KEYS: LazyLock<[TestRsaKey; 2]> = LazyLock::new(|| [generate_key(), generate_key()]);

fn generate_key() -> TestRsaKey {
    let key_pair = KeyPair::generate(KeySize::Rsa2048).unwrap();
    let public_key = PublicKeyComponents::<Vec<u8>>::from(key_pair.public_key());
    let der = BASE64_STANDARD.encode(key_pair.as_der().unwrap().as_ref());
    TestRsaKey {
        pem: format!("-----BEGIN PRIVATE KEY-----\n{der}\n-----END PRIVATE KEY-----\n"),
        modulus: BASE64_URL_SAFE_NO_PAD.encode(public_key.n),
        exponent: BASE64_URL_SAFE_NO_PAD.encode(public_key.e),
    }
}
