// Weft's C API from Go: a goroutine blocks for each future. Prints `req-42: hello, weft`.
package main

// #cgo LDFLAGS: -lweft-c
// #include <weft.h>
import "C"

import (
	"fmt"
	"log"
	"runtime"
	"unsafe"
)

func check(err *C.weft_error) {
	if err != nil {
		log.Fatal(C.GoString(C.weft_error_message(err)))
	}
}

// put writes data at the start of remote, with a note. Weft uses the bytes after its call returns, so they are pinned.
func put(peer *C.weft_endpoint, data []byte, remote *C.weft_remote, note []byte) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(&data[0])
	pinner.Pin(&note[0])
	signal := C.weft_signal{note: unsafe.Pointer(&note[0]), note_size: C.size_t(len(note))}
	future := C.weft_put(peer, unsafe.Pointer(&data[0]), C.size_t(len(data)), remote, 0, &signal, 0)
	defer C.weft_future_free(future)
	check(C.weft_future_error(future))
}

func client(context *C.weft_context, address *C.char, key []byte) {
	var worker *C.weft_worker
	var inbox *C.weft_remote
	check(C.weft_worker_new(context, 0, &worker))
	check(C.weft_import_key(context, unsafe.Pointer(&key[0]), C.size_t(len(key)), &inbox))
	connected := C.weft_connect(worker, address)
	defer C.weft_future_free(connected)
	check(C.weft_future_error(connected))
	put(C.weft_future_endpoint(connected), []byte("hello, weft"), inbox, []byte("req-42"))
}

// Handles other than futures last as long as the program.
func main() {
	var context *C.weft_context
	var worker *C.weft_worker
	var listener *C.weft_listener
	var inbox *C.weft_region
	key, keySize := make([]byte, C.WEFT_MAX_KEY_SIZE), C.size_t(0)
	check(C.weft_context_new(nil, &context))
	check(C.weft_worker_new(context, 0, &worker))
	check(C.weft_listen(worker, C.CString("127.0.0.1:0"), &listener))
	check(C.weft_allocate(context, 4096, C.WEFT_WRITE, &inbox))
	check(C.weft_region_key(inbox, unsafe.Pointer(&key[0]), &keySize))

	go client(context, C.weft_listener_address(listener), key[:keySize]) // Usually in another process.

	noted := C.weft_next_note(worker, nil)
	defer C.weft_future_free(noted)
	check(C.weft_future_error(noted))
	note := C.GoBytes(C.weft_future_bytes(noted), C.int(C.weft_future_size(noted)))
	fmt.Printf("%s: %s\n", note, C.GoString((*C.char)(C.weft_region_data(inbox))))
}
