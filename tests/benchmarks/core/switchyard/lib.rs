//! Switchyard's translator with its default policy, from bytes to bytes. The clock is read here, so that the call
//! from Python is not charged to it.

use std::error::Error;
use std::ffi::{CStr, c_char};
use std::hint::black_box;
use std::sync::LazyLock;
use std::time::Instant;

use serde_json::{Value, from_slice, to_vec};
use switchyard_translation::{StreamTranslationState, TranslationEngine, TranslationPolicy, WireFormat};

type Outcome = Result<(), Box<dyn Error>>;

const FORMATS: [WireFormat; 3] = [WireFormat::OpenAiChat, WireFormat::OpenAiResponses, WireFormat::AnthropicMessages];
static ENGINE: LazyLock<TranslationEngine> = LazyLock::new(TranslationEngine::default);
static POLICY: LazyLock<TranslationPolicy> = LazyLock::new(TranslationPolicy::default);

fn request(source: WireFormat, target: WireFormat, body: &[u8]) -> Outcome {
    let output = ENGINE.translate_request(source, target, &from_slice::<Value>(body)?, &POLICY)?;
    black_box(to_vec(&output.body)?);
    Ok(())
}

fn response(source: WireFormat, target: WireFormat, body: &[u8]) -> Outcome {
    let output = ENGINE.translate_response(source, target, &from_slice::<Value>(body)?, &POLICY)?;
    black_box(to_vec(&output.body)?);
    Ok(())
}

fn stream(source: WireFormat, target: WireFormat, chunks: &[&[u8]]) -> Outcome {
    let mut state = StreamTranslationState::new(source, target);
    for chunk in chunks.iter().filter(|chunk| **chunk != b"[DONE]") {
        for event in ENGINE.translate_event(&mut state, source, target, &from_slice::<Value>(chunk)?)? {
            black_box(to_vec(&event)?);
        }
    }
    for event in ENGINE.finish_stream(&mut state, target)? {
        black_box(to_vec(&event)?);
    }
    Ok(())
}

/// The nanoseconds that one translation takes, or 0 if it fails. `kind` is 0 for a request, 1 for a response and 2 for
/// a stream, and the formats are places in `FORMATS`.
///
/// # Safety
///
/// `lines` must be a C string. It holds a body, or a stream with one chunk on each line.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn time_translation(kind: u32, source: u32, target: u32, lines: *const c_char) -> u64 {
    let bodies: Vec<&[u8]> = unsafe { CStr::from_ptr(lines) }.to_bytes().split(|byte| *byte == b'\n').collect();
    let (source, target) = (FORMATS[source as usize], FORMATS[target as usize]);
    let start = Instant::now();
    let outcome = match kind {
        0 => request(source, target, bodies[0]),
        1 => response(source, target, bodies[0]),
        _ => stream(source, target, &bodies),
    };
    outcome.map_or(0, |()| start.elapsed().as_nanos() as u64)
}
