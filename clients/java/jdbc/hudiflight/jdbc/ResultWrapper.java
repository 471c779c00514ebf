package hudiflight.jdbc;

import java.lang.reflect.Method;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;

/** A result set that leads back to our statement, and so never to Arrow's connection. */
class ResultWrapper extends Wrapper<ResultSet> {
  /** Null for metadata. */
  private final Statement statement;

  ResultWrapper(ResultSet arrow, Statement statement) {
    super(ResultSet.class, arrow);
    this.statement = statement;
  }

  static Object wrapIfRows(Object result, Statement statement) {
    return result instanceof ResultSet
        ? new ResultWrapper((ResultSet) result, statement).proxy
        : result;
  }

  @Override
  Object call(Method method, Object[] arguments) throws SQLException {
    return method.getName().equals("getStatement") ? statement : forward(method, arguments);
  }
}
