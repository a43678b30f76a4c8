//! Large request bodies, and the peak memory of the process that receives them.

use flate2::{Compression, write::GzEncoder};
use std::io::Write;

/// Returns `{"items":[{"id":0},…,{"id":1}],"id":ID,"text":"aaa…"}`, with `item_count` items of 9 bytes and 2 values
/// each. The `text` field pads the body to at least `min_bytes`.
pub fn generate_json(id: usize, item_count: usize, min_bytes: usize) -> String {
    let items = r#"{"id":0},"#.repeat(item_count - 1);
    let prefix = format!(r#"{{"items":[{items}{{"id":1}}],"id":{id},"text":""#);
    format!(r#"{prefix}{}"}}"#, "a".repeat(min_bytes.saturating_sub(prefix.len() + 2)))
}

/// Returns `id=ID&0=a&1=a…`, with `field_count` numbered fields.
pub fn generate_form(id: usize, field_count: usize) -> String {
    (0..field_count).fold(format!("id={id}"), |form, index| form + "&" + &index.to_string() + "=a")
}

pub fn compress_gzip(body: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(body).expect("writing to a Vec cannot fail");
    encoder.finish().expect("writing to a Vec cannot fail")
}

/// Returns `VmHWM` of process `pid` in MiB, or `None` without Linux's `/proc`.
pub fn read_peak_memory(pid: u32) -> Option<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_circumfix("VmHWM:", "kB"))?;
    Some(kibibytes.trim().parse::<f64>().ok()? / 1024.0)
}
