#include "tegula/Target/Target.h"

#include "Errors.h"
#include "LiveRanges.h"
#include "Workarounds.h"

#include "llvm/Config/llvm-config.h"
#include "llvm/IR/DiagnosticInfo.h"
#include "llvm/IR/DiagnosticPrinter.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/Verifier.h"
#include "llvm/IRReader/IRReader.h"
#include "llvm/Linker/Linker.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Pass.h"
#include "llvm/PassInfo.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/IPO/Internalize.h"

#include <mutex>

using namespace llvm;

namespace tegula {
namespace {

/// A parsed module and its target. LLVM exits on an unhandled error, so errors are collected here.
class Job {
public:
  Job(const std::string &ir, const Machine &machine, int level) {
    initializeLLVM();
    context.setDiagnosticHandlerCallBack(collect, this);
    Triple triple(machine.triple);
    std::string problem;
    const Target *found = TargetRegistry::lookupTarget(triple, problem);
    if (!found)
      throw std::runtime_error(problem);
    // Only operations marked `contract` fuse, so the lowering decides and not the target.
    TargetOptions options;
    options.AllowFPOpFusion = FPOpFusion::Standard;
    target.reset(found->createTargetMachine(triple, machine.cpu, machine.features, options,
                                            Reloc::PIC_, std::nullopt,
                                            CodeGenOpt::getLevel(level).value()));
    SMDiagnostic diagnostic;
    module = adopt(parseIR(MemoryBufferRef(ir, "tegula"), diagnostic, context), diagnostic);
    raw_string_ostream stream(errors);
    verifyModule(*module, &stream);
    raiseErrors();
  }

  void link(const std::string &path) {
    SMDiagnostic diagnostic;
    auto library = adopt(getLazyIRFileModule(path, diagnostic, context), diagnostic);
    auto hideLinked = [](Module &linked, const StringSet<> &names) {
      internalizeModule(linked, [&](const GlobalValue &v) { return !names.contains(v.getName()); });
    };
    Linker::linkModules(*module, std::move(library), Linker::LinkOnlyNeeded, hideLinked);
    raiseErrors();
  }

  void raiseErrors() const {
    if (!errors.empty())
      throw std::runtime_error(errors);
  }

  LLVMContext context;
  std::unique_ptr<TargetMachine> target;
  std::unique_ptr<Module> module;

private:
  static void collect(const DiagnosticInfo *info, void *job) {
    if (info->getSeverity() != DS_Error)
      return;
    raw_string_ostream stream(static_cast<Job *>(job)->errors);
    DiagnosticPrinterRawOStream printer(stream);
    info->print(printer);
  }

  std::unique_ptr<Module> adopt(std::unique_ptr<Module> parsed, const SMDiagnostic &diagnostic) {
    if (!parsed) {
      raw_string_ostream stream(errors);
      diagnostic.print(nullptr, stream, /*ShowColors=*/false);
      raiseErrors();
    }
    parsed->setTargetTriple(target->getTargetTriple());
    parsed->setDataLayout(target->createDataLayout());
    return parsed;
  }

  std::string errors;
};

/// A target offers no other way to leave out most of the passes that it adds.
class SelectivePassManager : public legacy::PassManager {
public:
  explicit SelectivePassManager(const std::vector<std::string> &skipped) : skipped(skipped) {}

  void add(Pass *pass) override {
    const PassInfo *info = Pass::lookupPassInfo(pass->getPassID());
    if (info && is_contained(skipped, info->getPassArgument()))
      delete pass;
    else
      PassManager::add(pass);
  }

private:
  const std::vector<std::string> &skipped;
};

} // namespace

void initializeLLVM() {
  static std::once_flag once;
  std::call_once(once, [] {
    InitializeAllTargetInfos();
    InitializeAllTargets();
    InitializeAllTargetMCs();
    InitializeAllAsmPrinters();
    InitializeAllAsmParsers();
    // Unwinding through LLVM leaks that compile's memory, which is better than aborting Python.
    install_fatal_error_handler(
        [](void *, const char *reason, bool) { throw std::runtime_error(reason); });
  });
}

Machine hostMachine() {
  std::vector<std::string> features;
  for (const auto &feature : sys::getHostCPUFeatures())
    features.push_back((feature.second ? "+" : "-") + feature.first().str());
  llvm::sort(features);
  return {sys::getProcessTriple(), sys::getHostCPUName().str(), join(features, ",")};
}

std::string llvmVersion() { return LLVM_VERSION_STRING; }

void setOption(const std::string &name, const std::string &value) {
  cl::Option *option = cl::getRegisteredOptions().lookup(name);
  if (!option || option->addOccurrence(0, name, value))
    throw std::runtime_error("LLVM does not take the option " + name + "=" + value);
}

std::string optimize(const std::string &ir, const Machine &machine, const std::string &pipeline,
                     const std::vector<std::string> &libraries) {
  Job job(ir, machine, 3);
  for (const std::string &path : libraries)
    job.link(path);
  markMeetings(*job.module);

  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager callGraph;
  ModuleAnalysisManager modules;
  PassBuilder builder(job.target.get());
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  builder.registerPipelineParsingCallback(
      [](StringRef name, FunctionPassManager &passes, ArrayRef<PassBuilder::PipelineElement>) {
        if (!name.consume_front("shorten-live-ranges<") || !name.consume_back(">"))
          return false;
        ShortenLiveRanges pass;
        for (StringRef step : split(name, ';'))
          if (step.getAsInteger(10, pass.steps.emplace_back()))
            return false;
        passes.addPass(std::move(pass));
        return true;
      });
  ModulePassManager passes;
  check(builder.parsePassPipeline(passes, pipeline));
  passes.run(*job.module, modules);
  job.raiseErrors();
  avoidMiscompiles(*job.module, *job.target);

  std::string text;
  raw_string_ostream(text) << *job.module;
  return text;
}

std::string emit(const std::string &ir, const Machine &machine, bool assembly, int level,
                 const std::vector<std::string> &skipped) {
  Job job(ir, machine, level);
  SmallString<0> output;
  {
    raw_svector_ostream stream(output);
    SelectivePassManager passes(skipped);
    auto kind = assembly ? CodeGenFileType::AssemblyFile : CodeGenFileType::ObjectFile;
    if (job.target->addPassesToEmitFile(passes, stream, nullptr, kind))
      throw std::runtime_error(machine.triple + " cannot emit this kind of file");
    passes.run(*job.module);
  }
  job.raiseErrors();
  return output.str().str();
}

} // namespace tegula
