// CUDA graphs: a capture collects the work of its streams in order, and a launch queues it again.
#include "graph.h"

#include <set>

using namespace sim;

struct CUgraph_st {
  std::vector<Work> nodes;
  std::vector<std::shared_ptr<void>> retained;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

namespace {

struct Capture {
  std::mutex mutex;
  CUgraph_st* graph = nullptr;
  std::set<Stream*> streams;
  unsigned long long id = 0;
  bool is_global = false, is_ruined = false;
};

Capture& current = *new Capture;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

}  // namespace

bool sim::is_captured(Stream& stream) {
  std::lock_guard lock(current.mutex);
  return current.streams.contains(&stream);
}

bool sim::capture(Stream& stream, Work& work) {
  std::lock_guard lock(current.mutex);
  if (!current.streams.contains(&stream)) return false;
  if (work) current.graph->nodes.push_back(std::move(work));
  return true;
}

void sim::join_capture(Stream& stream) {
  std::lock_guard lock(current.mutex);
  if (current.graph) current.streams.insert(&stream);
}

bool sim::ruins_capture() {
  std::lock_guard lock(current.mutex);
  bool ruins = current.graph && current.is_global && thread_mode == cudaStreamCaptureModeGlobal;
  current.is_ruined |= ruins;
  return ruins;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(thread_mode, *mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  std::lock_guard lock(current.mutex);
  if (current.graph) return cudaErrorNotSupported;
  current.graph = new CUgraph_st;
  current.streams = {&context().stream(handle)};
  current.id++;
  current.is_global = mode == cudaStreamCaptureModeGlobal;
  current.is_ruined = false;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  std::lock_guard lock(current.mutex);
  *graph = current.graph;
  current.graph = nullptr;
  current.streams.clear();
  return current.is_ruined ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (cudaError_t error = start_driver()) return error;
  bool is_active = handle > cudaStreamPerThread && is_captured(*reinterpret_cast<Stream*>(handle));
  *status = is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = is_active ? current.id : 0;
  if (graph) *graph = is_active ? current.graph : nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = graph->nodes.size(), cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t graph,
                                          unsigned long long) {
  return *made = new CUgraphExec_st{*graph}, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t handle) {
  return launch(handle, [nodes = graph->nodes] {
    for (const Work& node : nodes) node();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { return delete graph, cudaSuccess; }

cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* object, cudaHostFn_t destroy,
                                 unsigned, unsigned) {
  return *made = new CUuserObject_st{{object, destroy}}, cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t user, unsigned,
                                      unsigned flags) {
  graph->retained.push_back(user->object);
  if (flags & cudaGraphUserObjectMove) delete user;
  return cudaSuccess;
}

}  // extern "C"
