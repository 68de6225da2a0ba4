// The way to Python: its callbacks, and the line that an operation came from.
#pragma once
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/utils/pybind.h>

#include <frameobject.h>

// Declared here because their headers would double the time to compile.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();
}
namespace torch::jit {
TORCH_API py::object toPyObject(c10::IValue);
}

namespace emulation {

// Needs the GIL. Never take the GIL while holding `state`.
inline py::object python(const char* name) {
  return py::module_::import("harness.emulation.callbacks").attr(name);
}

// Of a file. `Author` in runtime.py says what each means.
enum class Author { kUser, kLibrary, kParallelism, kPlumbing, kObserver, kStart };

struct Frame {
  PyObject* code = nullptr;
  int line = 0;
  auto operator<=>(const Frame&) const = default;
};

struct Site {
  Frame user{}, library{}, parallelism{};  // the innermost of each
  bool in_backward = false, by_observer = false;
  auto operator<=>(const Site&) const = default;
};

inline Site backward_site;  // for autograd's threads, which have no frames of the user's

inline Author author_of(PyObject* code) {
  static auto& known = *new ska::flat_hash_map<PyObject*, Author>;
  if (auto found = known.find(code); found != known.end()) return found->second;
  auto author = Author(python("author_of")(py::handle(code).attr("co_filename")).cast<int>());
  Py_INCREF(code);  // so that neither this key nor a Site can dangle
  return known[code] = author;
}

inline Site current_site() {
  Site site;
  if (!Py_IsInitialized()) return site;
  site.in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  py::gil_scoped_acquire gil;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    Author author = author_of(code.ptr());
    if (author == Author::kStart) break;
    if (author == Author::kObserver && !site.library.code) return {.by_observer = true};
    Frame* slot = author == Author::kUser          ? &site.user
                  : author == Author::kLibrary     ? &site.library
                  : author == Author::kParallelism ? &site.parallelism
                                                   : nullptr;
    if (slot && !slot->code) *slot = {code.ptr(), PyFrame_GetLineNumber(raw)};
    if (site.user.code) return site;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  if (!site.in_backward) return site;
  site.user = backward_site.user;
  if (!site.library.code) site.library = backward_site.library;
  return site;
}

// The fields of `Line` in runtime.py.
inline py::tuple to_python(const Site& site) {
  auto frame = [](Frame each) -> py::object {
    return each.code ? py::object(py::make_tuple(py::handle(each.code), each.line)) : py::none();
  };
  return py::make_tuple(frame(site.user), frame(site.library), frame(site.parallelism), site.in_backward);
}

inline py::list to_python(c10::ArrayRef<c10::IValue> values) {
  py::list objects;
  for (const auto& value : values) objects.append(torch::jit::toPyObject(value));
  return objects;
}

}  // namespace emulation
