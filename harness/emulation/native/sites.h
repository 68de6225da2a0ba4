// The way to Python: its callbacks, and the line that an operation came from.
#pragma once
#include <torch/csrc/utils/pybind.h>

#include <frameobject.h>

namespace emulation {

// Needs the GIL. Never take the GIL while holding `state`.
inline py::object python(const char* name) {
  return py::module_::import("harness.emulation.callbacks").attr(name);
}

// Of a file. `Author` in callbacks.py says what each means.
enum class Author { kUser, kLibrary, kTorch, kParallelism, kWrapper, kObserver, kStart };

struct Site {
  PyObject* code = nullptr;  // the user's innermost frame, or failing that a library's
  int line = 0;
  bool by_torch = true, by_parallelism = false, by_observer = false;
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
  py::gil_scoped_acquire gil;
  bool innermost = true;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    Author author = author_of(code.ptr());
    if (author == Author::kStart) break;
    if (author == Author::kObserver && !site.code) return {.by_observer = true};
    if (author == Author::kParallelism && !site.code) site.by_parallelism = true;
    if (author == Author::kUser || (author == Author::kLibrary && !site.code)) {
      site.code = code.ptr(), site.line = PyFrame_GetLineNumber(raw);
      site.by_torch = site.by_torch && !innermost;
      if (author == Author::kUser) return site;
    }
    innermost = innermost && author == Author::kWrapper;
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  if (!site.code) site.code = backward_site.code, site.line = backward_site.line;
  return site;
}

inline py::tuple to_python(const Site& site) {
  return py::make_tuple(site.code ? py::handle(site.code) : py::handle(Py_None), site.line, site.by_torch,
                        site.by_parallelism);
}

}  // namespace emulation
