add_library(TegulaDialects STATIC
  Access.cpp
  Registration.cpp
  Tile/Dialect.cpp
  Tile/Folders.cpp
  Tile/Verifiers.cpp
  TileGPU/Dialect.cpp
  TileGPU/Verifiers.cpp)
target_link_libraries(TegulaDialects PRIVATE TegulaMLIR)
tegula_tablegen(TegulaDialects tegula/Dialect/Tile/TileOps.td DIALECT tile
  dialect-decls dialect-defs typedef-decls typedef-defs op-decls op-defs)
tegula_tablegen(TegulaDialects tegula/Dialect/TileGPU/TileGPUOps.td DIALECT tilegpu
  dialect-decls dialect-defs attrdef-decls attrdef-defs typedef-decls typedef-defs op-decls op-defs)

tegula_python_module(_dialects Bindings.cpp)
target_link_libraries(_dialects PRIVATE TegulaDialects)
