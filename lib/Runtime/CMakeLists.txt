find_package(Threads REQUIRED)

tegula_python_module(_runtime
  Bindings.cpp
  OpenMP.cpp
  Pool.cpp
  ThreadCount.cpp
  Xla/Handler.cpp
  Xla/Launch.cpp)
target_link_libraries(_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
