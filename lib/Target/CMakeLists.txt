add_library(TegulaTarget STATIC Codegen.cpp LiveRanges.cpp Loader.cpp Widenings.cpp Workarounds.cpp)
target_link_libraries(TegulaTarget PRIVATE TegulaLLVM)
target_compile_options(TegulaTarget PRIVATE -UNDEBUG -O1)

tegula_python_module(_llvm Bindings.cpp)
find_package(Threads REQUIRED)
target_link_libraries(_llvm PRIVATE TegulaTarget Threads::Threads)
