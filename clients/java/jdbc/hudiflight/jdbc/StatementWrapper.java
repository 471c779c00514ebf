package hudiflight.jdbc;

import java.lang.reflect.Method;
import java.sql.BatchUpdateException;
import java.sql.PreparedStatement;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;

/** A plain or prepared statement, which runs in its connection's transaction. */
final class StatementWrapper extends Wrapper<Statement> {
  private final ConnectionWrapper connection;
  /** Null for a plain statement. */
  private final String preparedSql;
  /** The text of each entry of the batch. Arrow's statement holds their parameters. */
  private final List<String> batch = new ArrayList<>();

  StatementWrapper(ConnectionWrapper connection, Statement arrow) {
    this(connection, arrow, null);
  }

  StatementWrapper(ConnectionWrapper connection, Statement arrow, String preparedSql) {
    super(preparedSql == null ? Statement.class : PreparedStatement.class, arrow);
    this.connection = connection;
    this.preparedSql = preparedSql;
    connection.statements.add(arrow);
  }

  @Override
  Object call(Method method, Object[] arguments) throws SQLException {
    switch (method.getName()) {
      case "execute":
      case "executeQuery":
      case "executeUpdate":
      case "executeLargeUpdate":
        String sql = sql(arguments);
        return wrap(connection.transactions.execute(sql, () -> forward(method, arguments)));
      case "addBatch":
        forward(method, arguments);
        batch.add(sql(arguments));
        return null;
      case "clearBatch":
        batch.clear();
        return forward(method, arguments);
      case "executeBatch":
        return Arrays.stream(executeBatch())
            .mapToInt(count -> (int) Math.min(count, Integer.MAX_VALUE))
            .toArray();
      case "executeLargeBatch":
        return executeBatch();
      case "getConnection":
        return connection.proxy;
      case "close":
        return arrow.isClosed() ? null : forward(method, arguments);
      default:
        return wrap(forward(method, arguments));
    }
  }

  private String sql(Object[] arguments) {
    return arguments.length > 0 ? (String) arguments[0] : preparedSql;
  }

  private Object wrap(Object result) {
    return ResultWrapper.wrapIfRows(result, proxy);
  }

  private long[] executeBatch() throws SQLException {
    try {
      return preparedSql == null || batch.isEmpty() ? executeEach() : executePrepared();
    } finally {
      batch.clear();
      arrow.clearBatch();
    }
  }

  /** Arrow's driver cannot run a batch of texts. */
  private long[] executeEach() throws SQLException {
    long[] counts = new long[batch.size()];
    for (int n = 0; n < counts.length; n++) {
      String sql = batch.get(n);
      try {
        counts[n] = connection.transactions.execute(sql, () -> arrow.executeLargeUpdate(sql));
      } catch (SQLException | RuntimeException error) {
        throw batchError(error, Arrays.copyOf(counts, n));
      }
    }
    return counts;
  }

  /** The server runs the batch as one statement with one count, but JDBC wants one per entry. */
  private long[] executePrepared() throws SQLException {
    try {
      long total = connection.transactions.execute(preparedSql, arrow::executeLargeBatch)[0];
      long[] counts = new long[batch.size()];
      Arrays.fill(counts, counts.length == 1 ? total : Statement.SUCCESS_NO_INFO);
      return counts;
    } catch (SQLException | RuntimeException error) {
      throw batchError(error, new long[0]);
    }
  }

  private static BatchUpdateException batchError(Exception error, long[] counts) {
    SQLException cause = Errors.translate(error);
    return new BatchUpdateException(cause.getMessage(), cause.getSQLState(), 0, counts, cause);
  }
}
