find_package(Threads REQUIRED)

tegula_python_module(_runtime
  AtomicsGate.cpp
  Bindings.cpp
  Job.cpp
  OpenMP.cpp
  Dispatch/Arrays.cpp
  Dispatch/Dispatcher.cpp
  Dispatch/Fingerprint.cpp
  Dispatch/Launch.cpp
  Pool.cpp
  Preemption.cpp
  ThreadCount.cpp
  Xla/Handler.cpp
  Xla/Launch.cpp)
target_link_libraries(_runtime PRIVATE Threads::Threads rt ${CMAKE_DL_LIBS})

# Exported C headers hold a copy.
install(FILES "${PROJECT_SOURCE_DIR}/include/tegula/Runtime/gpu_launch.h" DESTINATION tegula/_native)

# Only for the layout of an array, which all of NumPy 2 shares. Nothing links against it.
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import numpy; print(numpy.get_include())"
  OUTPUT_VARIABLE TEGULA_NUMPY_INCLUDE OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(_runtime SYSTEM PRIVATE "${TEGULA_NUMPY_INCLUDE}")
