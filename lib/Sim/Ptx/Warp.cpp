// Control flow within a warp. Diverged lanes form paths; the one furthest behind runs first, and
// paths that reach the same instruction join again.

#include "Machine.h"

namespace tegula::sim {
namespace {

constexpr uint32_t kLoopsPerTurn = 1 << 14;
constexpr int kPoison = 0xff;

constexpr std::array<Mask, kLanes> kLaneBits = [] {
  std::array<Mask, kLanes> bits{};
  for (unsigned lane = 0; lane < kLanes; ++lane)
    bits[lane] = 1u << lane;
  return bits;
}();

void fillSpecialRegisters(Warp &warp) {
  const Grid &grid = *warp.grid;
  const Launch &launch = grid.launch;
  auto fill = [&](unsigned row, uint32_t value) {
    std::fill_n(warp.special[row].lanes, kLanes, value);
  };
  uint64_t rest = warp.program->number;
  for (unsigned axis = 0; axis < 3; ++axis) {
    fill(kNtid + axis, launch.block[axis]);
    fill(kNctaid + axis, launch.grid[axis]);
    uint32_t id = rest % launch.grid[axis], size = launch.cluster[axis];
    fill(kCtaid + axis, id);
    fill(kClusterId + axis, id / size);
    fill(kClusterCount + axis, launch.grid[axis] / size);
    fill(kIdInCluster + axis, id % size);
    fill(kClusterShape + axis, size);
    rest /= launch.grid[axis];
  }
  fill(kRank, warp.program->rank);
  fill(kRanks, grid.ranks);
  fill(kExplicitCluster, launch.explicitCluster);
  uint64_t workspace = launch.cooperative ? grid.code.workspace.address : 0;
  fill(kWorkspaceHigh, workspace >> 32);
  fill(kWorkspaceLow, workspace);
  fill(kWarpId, warp.index);
  fill(kSmId, warp.program->number % launch.multiprocessors);
  fill(kSmCount, launch.multiprocessors);
  fill(kDynamicSharedSize, launch.dynamicSharedBytes);
  fill(kTotalSharedSize, launch.dynamicSharedBytes + grid.info.staticSharedBytes);
  auto fillShared = [&](unsigned row, unsigned wideRow, uint32_t offset) {
    uint32_t address = inRank(offset, warp.program->rank);
    fill(row, address);
    std::fill_n(warp.row<uint64_t>({wideRow, Bank::Special}), kLanes, address);
  };
  fillShared(kOwnShared, kOwnSharedWide, 0);
  fillShared(kDynamicShared, kDynamicSharedWide, grid.kernel.dynamicSharedBase);
  unsigned first = warp.thread(0), width = launch.block[0], height = launch.block[1];
  unsigned x = first % width, y = first / width % height, z = first / width / height;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    auto set = [&](unsigned row, uint32_t value) { warp.special[row].lanes[lane] = value; };
    Mask self = 1u << lane, below = self - 1;
    set(kTid, x);
    set(kTid + 1, y);
    set(kTid + 2, z);
    set(kLaneId, lane);
    set(kLaneMaskEq, self);
    set(kLaneMaskLt, below);
    set(kLaneMaskLe, below | self);
    set(kLaneMaskGt, ~(below | self));
    set(kLaneMaskGe, ~below);
    if (++x == width) {
      x = 0;
      y = y + 1 == height ? 0 : y + 1;
      z += y == 0;
    }
  }
}

} // namespace

void GroupQueue::waitUntilAtMost(uint64_t pending) {
  for (; groups.size() > pending; groups.pop_front())
    completed = groups.front();
}

void Warp::start(Program &owner, unsigned number) {
  program = &owner;
  grid = owner.grid;
  cluster = owner.cluster;
  index = number;
  firstActor = (owner.rank * grid->warps + number) * kLanes;
  state = Running;
  launched = live = lowBits(std::min(kLanes, grid->threads - number * kLanes));
  carry = strays = informed = 0;
  midTurn = false;
  paths.assign(1, {grid->kernel.entry, live});
  current = &grid->code.instructions[grid->kernel.entry];
  if (registers.size() < grid->kernel.rows)
    registers.resize(grid->kernel.rows);
  if (!owner.hasRunBefore && !registers.empty())
    std::memset(registers.data(), kPoison, grid->kernel.rows * sizeof(Row));
  local.assign(size_t(grid->info.localBytes) * kLanes, std::byte(kPoison));
  banks[int(Bank::Registers)] = registers.data();
  banks[int(Bank::Constants)] = const_cast<Row *>(grid->code.constants.data());
  banks[int(Bank::Special)] = special;
  fillSpecialRegisters(*this);
  polls = {};
  clock = 1;
  knows.clear();
  behindBarrier = {};
  fences.clear();
  copies.clear();
  copyGroups = copyGroupsDone = {};
  bulkStores.clear();
  bulkLoads.clear();
  wgmma.actor = wgmma.issued = wgmma.completed = 0;
  wgmma.groups.clear();
  wgmmaTouched = true;
  wgmmaUses.clear();
  tensorLoads = tensorStores = {};
  clusterPhase = 0;
}

void Warp::widen(Operand operand, uint64_t *__restrict values) const {
  if (operand.bytes == 8) {
    std::copy_n(row<uint64_t>(operand), kLanes, values);
    return;
  }
  const uint32_t *narrow = row<uint32_t>(operand), flip = operand.negated;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    values[lane] = narrow[lane] ^ flip;
}

Mask Warp::test(Operand predicate) const {
  const uint32_t *values = row<uint32_t>(predicate);
  Mask mask = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane)
    mask |= -(values[lane] & 1) & kLaneBits[lane];
  return predicate.negated ? ~mask : mask;
}

void Warp::poll(uint64_t observed, bool global) {
  size_t pc = current - grid->code.instructions.data();
  uint64_t signature = (observed + pc) * 0x9e3779b97f4a7c15 | 1;
  if (std::find(polls.begin(), polls.end(), signature) == polls.end()) {
    std::copy_backward(polls.begin(), polls.end() - 1, polls.end());
    polls[0] = signature;
    return;
  }
  yields = true;
  ++grid->idlePolls;
  cluster->patience -= global && cluster->patience;
}

bool Warp::run(uint64_t instructions) {
  instructionsLeft = instructions;
  if (!std::exchange(midTurn, false)) {
    loopsLeft = kLoopsPerTurn;
    for (Path &path : paths)
      if (path.state == Path::Yielded)
        path.state = Path::Ready;
  }
  while (state == Running) {
    if (!instructionsLeft) {
      midTurn = true;
      return false;
    }
    Path *chosen = nullptr;
    for (Path &path : paths)
      if (path.state == Path::Ready && (!chosen || path.pc < chosen->pc))
        chosen = &path;
    if (!chosen) {
      if (meetAcrossInstructions())
        continue;
      return true;
    }
    Path joined{chosen->pc, 0};
    std::erase_if(paths, [&](const Path &path) {
      joined.mask |= path.pc == joined.pc ? path.mask : 0;
      return path.pc == joined.pc;
    });
    runPath(joined);
  }
  return true;
}

void Warp::runPath(Path path) {
  const Instruction *instructions = grid->code.instructions.data();
  Tally *tallies = grid->tallies.data();
  uint32_t meeting = UINT32_MAX;
  for (const Path &other : paths)
    if (other.pc > path.pc)
      meeting = std::min(meeting, other.pc);
  while (path.pc < meeting && instructionsLeft) {
    --instructionsLeft;
    const Instruction &instruction = *(current = &instructions[path.pc]);
    Mask mask = instruction.guarded ? path.mask & test(instruction.guard) : path.mask;
    if (!mask) {
      ++path.pc;
      continue;
    }
    bool collective = instruction.flow == Flow::Members || instruction.flow == Flow::Aligned;
    if (collective && !converge(path, mask))
      break;
    ++tallies[path.pc++].executed;
    if (wgmma.completed != wgmma.issued || !wgmmaTouched)
      checkWgmmaRegisters(mask);
    if (instruction.flow == Flow::Next) {
      instruction.run(*this, instruction, mask);
      continue;
    }
    yields = false;
    if (instruction.run)
      instruction.run(*this, instruction, mask);
    if (instruction.flow == Flow::Exit) {
      path.mask &= ~mask;
      leave(mask);
      break;
    }
    if (instruction.flow == Flow::Indirect) {
      jumpEach(path, mask);
      break;
    }
    if (instruction.flow == Flow::Branch || instruction.flow == Flow::Call) {
      if (mask != path.mask)
        paths.push_back({path.pc, path.mask & ~mask});
      if (instruction.target < path.pc && !--loopsLeft) {
        // A long loop counts as work, but must not starve the threads that it may depend on.
        loopsLeft = kLoopsPerTurn;
        yields = true;
        grid->progress();
        cluster->patience -= cluster->patience != 0;
      }
      path = {instruction.target, mask};
      if (!paths.empty() && !yields)
        break;
    }
    if (yields)
      path.state = Path::Yielded;
    if (yields || state != Running)
      break;
  }
  if (path.mask)
    paths.push_back(path);
}

/// Whether all the lanes that the current instruction needs are here. If not, parks the path.
bool Warp::converge(Path &path, Mask mask) {
  Mask needed = live;
  if (current->flow == Flow::Members) {
    const uint32_t *members = row<uint32_t>(current->operands.back());
    needed = 0;
    for (unsigned lane : Lanes{mask}) {
      if (!(members[lane] >> lane & 1))
        fault(Fault::Kind::IllegalInstruction, lane, "the thread is not in its own member mask");
      needed |= members[lane] & live;
    }
  }
  if (needed & ~path.mask) {
    path.state = Path::Parked;
    if (current->kind == Class::Barrier && current->flow == Flow::Aligned)
      for (const Path &other : paths)
        if (grid->code.instructions[other.pc].flow != Flow::Exit)
          strays |= other.mask;
    return false;
  }
  if (needed & ~mask)
    fault(Fault::Kind::Deadlock, firstLane(needed & ~mask),
          current->kind == Class::Barrier
              ? "divergent barrier: this thread skips a barrier that others in its warp execute"
              : "divergent warp: this thread skips an instruction that needs all its lanes");
  strays &= ~mask;
  return true;
}

/// With no path ready: lets through lanes that wait for each other at different instructions.
bool Warp::meetAcrossInstructions() {
  if (std::any_of(paths.begin(), paths.end(), [](auto &p) { return p.state == Path::Yielded; }))
    return false;
  const Instruction *instructions = grid->code.instructions.data();
  const Instruction &first = *(current = &instructions[paths[0].pc]);
  auto key = [&](const Path &path) {
    return get(instructions[path.pc].operands[0], firstLane(path.mask));
  };
  for (const Path &path : paths) {
    const Instruction &other = instructions[path.pc];
    if (!first.meetsAnywhere || !other.meetsAnywhere || other.run != first.run ||
        (first.flow == Flow::Aligned && key(path) != key(paths[0])))
      fault(Fault::Kind::Deadlock, firstLane(paths[0].mask),
            std::string(first.kind == Class::Barrier ? "divergent barrier" : "divergent warp") +
                ": this thread waits for lanes of its warp that wait elsewhere\n" +
                grid->describe(instructions[paths.back().pc]));
  }
  ++tally().executed;
  Mask mask = paths[0].mask;
  for (Path &path : paths)
    path = {path.pc + 1, path.mask};
  strays = 0;
  first.run(*this, first, mask);
  return true;
}

void Warp::leave(Mask mask) {
  for (Path &path : paths) {
    if (path.state != Path::Parked)
      continue;
    const Instruction &waiting = grid->code.instructions[path.pc];
    if (mask & strays && !waiting.meetsAnywhere) {
      current = &waiting;
      fault(Fault::Kind::Deadlock, firstLane(mask & strays),
            "divergent barrier: this thread goes around a barrier where others in its warp wait");
    }
    path.state = Path::Ready;
  }
  live &= ~mask;
  if (!live) {
    state = Done;
    program->warpEnded(*this);
  }
}

void Warp::jumpEach(Path &path, Mask mask) {
  const uint32_t *choices = row<uint32_t>(current->operands[0]);
  const std::vector<uint32_t> &table = current->table;
  path.mask &= ~mask;
  while (mask) {
    uint32_t choice = choices[firstLane(mask)];
    if (!table.empty() && choice >= table.size())
      fault(Fault::Kind::IllegalInstruction, firstLane(mask), "the branch index is out of range");
    Mask same = 0;
    for (unsigned lane : Lanes{mask})
      same |= Mask(choices[lane] == choice) << lane;
    paths.push_back({table.empty() ? choice : table[choice], same});
    mask &= ~same;
  }
}

void Warp::checkWgmmaRegisters(Mask mask) {
  if (current->kind == Class::Wgmma)
    return;
  const std::vector<Operand> &operands = current->operands;
  auto useOf = [&](Operand operand) {
    return operand.bank == Bank::Registers ? wgmmaUses[operand.row] : 0;
  };
  // Compilers copy accumulators between virtual registers, and ptxas makes those copies vanish.
  if (current->copies) {
    uint32_t use = 0;
    for (Operand operand : operands)
      if (!operand.written && useOf(operand) & 1)
        use = std::max(use, useOf(operand));
    for (Operand operand : operands)
      if (operand.written && operand.bank == Bank::Registers)
        wgmmaUses[operand.row] = use;
    return;
  }
  for (Operand operand : operands) {
    uint32_t use = useOf(operand);
    wgmmaTouched |= use & 1 || (use && operand.written);
    if (use / 2 > wgmma.completed && (use & 1 || operand.written))
      fault(
          Fault::Kind::Hazard, firstLane(mask),
          std::string(use & 1 ? "use of a wgmma accumulator" : "reuse of a wgmma input register") +
              " before the wait (wgmma.wait_group)\nthe latest wgmma was\n" +
              grid->describe(*wgmma.latest));
  }
}

} // namespace tegula::sim
