// Ends an RPC session that has gone wrong, in a way that leaves the server serving.
//
// A server runs each session in a process of its own, and TVM's Python server stops for good when
// that process fails. So these end the process with status 0; the client sees its connection close.
#pragma once

#include <thread>

#include "../bindings/refuse.h"
#include "../src/base/file.h"

namespace flashmem {

// For the rest of the process: ends the session on a crash, or when an Alarm goes off.
void catch_hangs_and_crashes();

// Goes off unless it is destroyed in time. There is one at a time.
class Alarm {
 public:
  explicit Alarm(unsigned seconds) { alarm(seconds); }
  Alarm(const Alarm&) = delete;
  Alarm& operator=(const Alarm&) = delete;
  ~Alarm() { alarm(0); }
};

// While this lives, ends the session as soon as the client is gone, even in the middle of a call.
class ClientWatch {
 public:
  ClientWatch();
  ClientWatch(const ClientWatch&) = delete;
  ClientWatch& operator=(const ClientWatch&) = delete;
  ~ClientWatch();

 private:
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace flashmem
