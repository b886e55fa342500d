//! Weft's C API from Rust: its futures are awaited, on any executor. Prints `req-42: hello, weft`.

use std::ffi::{c_char, c_void, CStr};
use std::future::Future;
use std::pin::{pin, Pin};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

type Handle = *mut c_void;

// What bindgen would make of weft.h.
#[link(name = "weft-c")]
extern "C" {
    fn weft_error_message(error: Handle) -> *const c_char;
    fn weft_error_free(error: Handle);
    fn weft_future_watch(
        future: Handle,
        callback: extern "C" fn(Handle, *const c_void),
        argument: *const c_void,
    ) -> bool;
    fn weft_future_error(future: Handle) -> Handle;
    fn weft_future_size(future: Handle) -> usize;
    fn weft_future_bytes(future: Handle) -> *const u8;
    fn weft_future_endpoint(future: Handle) -> Handle;
    fn weft_future_free(future: Handle);
    fn weft_context_new(settings: *const *const c_char, context: *mut Handle) -> Handle;
    fn weft_allocate(context: Handle, size: usize, access: u32, region: *mut Handle) -> Handle;
    fn weft_region_data(region: Handle) -> *const c_char;
    fn weft_region_key(region: Handle, key: *mut u8, key_size: *mut usize) -> Handle;
    fn weft_import_key(context: Handle, key: *const u8, key_size: usize, remote: *mut Handle) -> Handle;
    fn weft_worker_new(context: Handle, flags: u32, worker: *mut Handle) -> Handle;
    fn weft_listen(worker: Handle, address: *const c_char, listener: *mut Handle) -> Handle;
    fn weft_listener_address(listener: Handle) -> *const c_char;
    fn weft_connect(worker: Handle, address: *const c_char) -> Handle;
    fn weft_put(
        peer: Handle,
        data: *const u8,
        size: usize,
        remote: Handle,
        offset: usize,
        signal: &Signal,
        flags: u32,
    ) -> Handle;
    fn weft_next_note(worker: Handle, source: Handle) -> Handle;
}

const WRITE: u32 = 2;

#[repr(C)]
struct Signal {
    note: *const u8,
    note_size: usize,
    counter: Handle,
    counter_offset: usize,
    amount: u64,
}

unsafe fn outcome_of(error: Handle) -> Result<(), String> {
    if error.is_null() {
        return Ok(());
    }
    Err(CStr::from_ptr(weft_error_message(error)).to_string_lossy().into_owned())
}

unsafe fn check(error: Handle) -> Result<(), String> {
    let outcome = outcome_of(error);
    weft_error_free(error);
    outcome
}

#[derive(Default)]
struct Progress {
    is_done: bool,
    waker: Option<Waker>,
}

/// Owns a `weft_future`. Await it by reference, and then ask it for its value.
struct Operation {
    future: Handle,
    progress: Arc<Mutex<Progress>>,
}

extern "C" fn complete(_future: Handle, argument: *const c_void) {
    let shared = unsafe { Arc::from_raw(argument.cast::<Mutex<Progress>>()) };
    let mut progress = shared.lock().unwrap();
    progress.is_done = true;
    if let Some(waker) = progress.waker.take() {
        waker.wake();
    }
}

impl Operation {
    unsafe fn new(future: Handle) -> Self {
        let progress = Arc::<Mutex<Progress>>::default();
        let argument = Arc::into_raw(progress.clone()).cast();
        if !weft_future_watch(future, complete, argument) {
            complete(future, argument);
        }
        Self { future, progress }
    }
}

impl Future for Operation {
    type Output = Result<(), String>;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let mut progress = self.progress.lock().unwrap();
        if progress.is_done {
            return Poll::Ready(unsafe { outcome_of(weft_future_error(self.future)) });
        }
        progress.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        unsafe { weft_future_free(self.future) }
    }
}

/// Its other handles last as long as the program.
async unsafe fn greet() -> Result<(), String> {
    let [mut context, mut worker, mut listener, mut inbox, mut remote] = [null_mut(); 5];
    let (mut key, mut key_size) = ([0; 256], 0);
    check(weft_context_new(null(), &mut context))?;
    check(weft_worker_new(context, 0, &mut worker))?;
    check(weft_listen(worker, b"127.0.0.1:0\0".as_ptr().cast(), &mut listener))?;
    check(weft_allocate(context, 4096, WRITE, &mut inbox))?;
    check(weft_region_key(inbox, key.as_mut_ptr(), &mut key_size))?;

    let mut client = null_mut(); // Usually in another process.
    check(weft_worker_new(context, 0, &mut client))?;
    check(weft_import_key(context, key.as_ptr(), key_size, &mut remote))?;
    let mut connected = Operation::new(weft_connect(client, weft_listener_address(listener)));
    (&mut connected).await?;
    let peer = weft_future_endpoint(connected.future);

    let (greeting, id) = ("hello, weft", "req-42");
    let signal = Signal { note: id.as_ptr(), note_size: id.len(), counter: null_mut(), counter_offset: 0, amount: 0 };
    let mut noted = Operation::new(weft_next_note(worker, null_mut()));
    Operation::new(weft_put(peer, greeting.as_ptr(), greeting.len(), remote, 0, &signal, 0)).await?;

    (&mut noted).await?;
    let note = std::slice::from_raw_parts(weft_future_bytes(noted.future), weft_future_size(noted.future));
    println!("{}: {}", String::from_utf8_lossy(note), CStr::from_ptr(weft_region_data(inbox)).to_string_lossy());
    Ok(())
}

struct Unpark(std::thread::Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The smallest executor. A service has Tokio's, or another.
fn main() -> Result<(), String> {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    let mut task = pin!(unsafe { greet() });
    loop {
        match task.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => std::thread::park(),
        }
    }
}
