#include "Knowledge.h"

namespace tegula::sim {
namespace {

constexpr uint64_t keyOf(uint32_t cluster, unsigned who) { return uint64_t(cluster) << 32 | who; }

} // namespace

History::Event History::add(Node node) {
  nodes.push_back(node);
  return nodes.size() - 1;
}

History::Event History::addThread(Event before, uint32_t cluster, unsigned thread, uint32_t clock) {
  return add({before, 0, cluster, thread, clock});
}

History::Event History::addAgent(Event before, uint32_t cluster, unsigned agent, uint32_t clock) {
  return add({before, 0, cluster, kFirstAsyncActor + agent, clock});
}

History::Event History::joinDistinct(Event a, Event b) {
  auto [older, newer] = std::minmax(a, b);
  if (nodes[newer].left == older || nodes[newer].right == older)
    return newer;
  // Lanes that learn the same thing get the same event, and so share one search.
  Event &recent = recentJoins[(older * 31 + newer) % recentJoins.size()];
  if (nodes[recent].left != older || nodes[recent].right != newer)
    recent = add({older, newer, 0, 0, 0});
  return recent;
}

History::Search &History::searchFrom(Event root) {
  auto found = std::find_if(searches.begin(), searches.end() - 1,
                            [&](const Search &search) { return search.root == root; });
  std::rotate(searches.begin(), found, found + 1);
  Search &search = searches.front();
  if (search.root != root) {
    search = {root, {}, {}};
    search.ahead.push(root);
  }
  return search;
}

bool History::includes(Event event, uint32_t cluster, unsigned actor, uint32_t clock) {
  if (!event || isIsolated(cluster))
    return false;
  Search &search = searchFrom(event);
  uint64_t agent = keyOf(cluster, kFirstAsyncActor + agentOf(actor));
  uint64_t thread = isThread(actor) ? keyOf(cluster, actor) : agent;
  for (uint64_t key : {agent, thread})
    if (auto found = search.clocks.find(key); found != search.clocks.end())
      if (found->second >= clock)
        return true;
  while (!search.ahead.empty()) {
    // A node is newer than all that it includes, so the paths that lead to one come up together.
    Event next = search.ahead.top();
    while (!search.ahead.empty() && search.ahead.top() == next)
      search.ahead.pop();
    const Node &node = nodes[next];
    for (Event earlier : {node.left, node.right})
      if (earlier)
        search.ahead.push(earlier);
    if (!node.clock)
      continue;
    uint64_t key = keyOf(node.cluster, node.who);
    uint32_t &reached = search.clocks[key];
    reached = std::max(reached, node.clock);
    if ((key == agent || key == thread) && reached >= clock)
      return true;
  }
  return false;
}

void History::isolate(uint32_t cluster) {
  if (isolated.size() <= cluster)
    isolated.resize(size_t(cluster) + 1);
  isolated[cluster] = true;
}

void Frontier::learn(unsigned agent, uint32_t clock) {
  if (clock <= of(agent))
    return;
  if (clocks.size() <= agent)
    clocks.resize(agent + 1);
  clocks[agent] = clock;
  publishedClocks = 0;
}

void Frontier::join(History &history, const Frontier &other) {
  for (size_t agent = other.clocks.size(); agent--;)
    learn(agent, other.clocks[agent]);
  event = history.join(event, other.event);
}

History::Event Frontier::publish(History &history, uint32_t cluster) const {
  if (!publishedClocks)
    for (size_t agent = 0; agent < clocks.size(); ++agent)
      if (clocks[agent])
        publishedClocks = history.addAgent(publishedClocks, cluster, agent, clocks[agent]);
  return history.join(event, publishedClocks);
}

void Published::join(History &history, const Published &other) {
  for (unsigned view = 0; view < kViews; ++view)
    events[view] = history.join(events[view], other.events[view]);
}

void Knowledge::join(History &history, const Knowledge &other) {
  for (unsigned view = 0; view < kViews; ++view)
    views[view].join(history, other.views[view]);
}

void Knowledge::join(History &history, const Published &other) {
  for (unsigned view = 0; view < kViews; ++view)
    views[view].event = history.join(views[view].event, other.events[view]);
}

Published Knowledge::publish(History &history, uint32_t cluster) const {
  Published published;
  for (unsigned view = 0; view < kViews; ++view)
    published.events[view] = views[view].publish(history, cluster);
  return published;
}

void Knowledge::meet(const Knowledge &other) {
  for (unsigned view = 0; view < kViews; ++view) {
    Frontier &own = views[view];
    for (size_t agent = 0; agent < own.clocks.size(); ++agent)
      own.clocks[agent] = std::min(own.clocks[agent], other.views[view].of(agent));
    own.event = own.publishedClocks = 0;
  }
}

void Knowledge::clear() {
  for (Frontier &frontier : views) {
    frontier.clocks.clear();
    frontier.event = frontier.publishedClocks = 0;
  }
}

} // namespace tegula::sim
