add_library(TegulaSimPtx STATIC
  Cluster.cpp
  Contraction.cpp
  Counters.cpp
  Decoder.cpp
  Dependents.cpp
  Functions.cpp
  Hazards.cpp
  Knowledge.cpp
  Lexer.cpp
  Memory.cpp
  Module.cpp
  Ordering.cpp
  Parser.cpp
  Program.cpp
  Reports.cpp
  Scheduler.cpp
  Warp.cpp
  Instructions/Access.cpp
  Instructions/Approximations.cpp
  Instructions/BulkCopy.cpp
  Instructions/Collective.cpp
  Instructions/Control.cpp
  Instructions/Convert.cpp
  Instructions/Copy.cpp
  Instructions/Fence.cpp
  Instructions/Float.cpp
  Instructions/Fragments.cpp
  Instructions/Integer.cpp
  Instructions/Lanewise.cpp
  Instructions/Matrix.cpp
  Instructions/Mbarrier.cpp
  Instructions/Move.cpp
  Instructions/Peers.cpp
  Instructions/SharedMatrix.cpp
  Instructions/TensorCore.cpp
  Instructions/TensorMap.cpp
  Instructions/TensorMemory.cpp
  Instructions/TensorProduct.cpp
  Instructions/Wgmma.cpp)
target_include_directories(TegulaSimPtx PRIVATE .)
# Registers are read as whatever type an instruction names, and every rounding is spelled out.
target_compile_options(TegulaSimPtx PRIVATE
  -O2 -fno-strict-aliasing -ffp-contract=off -fno-math-errno -fno-trapping-math)
set_target_properties(TegulaSimPtx PROPERTIES
  CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
